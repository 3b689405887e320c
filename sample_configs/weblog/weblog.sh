#!/bin/sh
# The sh orders of weblog.flow. Each is called as: weblog.sh EXEC -key value ...
set -eu

action=$1
shift
while [ $# -gt 0 ]; do
    case $1 in
        -directory) directory=$2 ;;
        -log) log=$2 ;;
        -archive) archive=$2 ;;
        -sum) sum=$2 ;;
        -errors) errors=$2 ;;
        -page) page=$2 ;;
    esac
    shift 2
done

case $action in
    prepare)
        directory=$(mktemp -d "$PWD/scratch.XXXXXX")
        echo "Working in $directory"
        echo "work=$directory" >> "$GRIDTUI_OUTPUT"
        ;;
    compress)
        gzip -9 < "$log" > "$log.gz"
        echo "archive=$log.gz" >> "$GRIDTUI_OUTPUT"
        echo "sum=$(cksum < "$log")" >> "$GRIDTUI_OUTPUT"
        wc -c "$log" "$log.gz"
        ;;
    verify)
        if [ "$(gzip -d < "$archive" | cksum)" != "$sum" ]; then
            echo "$archive does not match the log" >&2
            exit 1
        fi
        # Standard output is the value _result.
        echo "$(($(wc -c < "$archive") / 1000)) kB, verified"
        ;;
    report)
        echo "Busiest page: $page"
        echo "Errors:       $errors%"
        echo "Archive:      $archive"
        ;;
    tidy)
        echo "The flow's state: $GRIDTUI_FLOW_STATE"
        # The value is empty if prepare did not set it. A failed flow keeps its files for a rerun.
        if [ -n "$directory" ] && [ "$GRIDTUI_FLOW_STATE" = succeeded ]; then
            rm -f "$directory/access.log" "$directory/access.log.gz"
            rmdir "$directory"
        fi
        ;;
esac
