#!/bin/sh
# Ignores SIGTERM, so a cancel has to wait for SIGKILL.
trap 'echo "SIGTERM? Not now."' TERM
page=0
while [ "$page" -lt 3600 ]; do
    page=$((page + 1))
    echo "reindexed page $page"
    sleep 1 &
    wait
done
