#!/bin/sh
# Totals one region. It overwrites its result, so a rerun is safe.
set -e
cd "closed/$GRIDTUI_BUSINESS_DATE"
awk -v region="$UGPSM_DATAID" '{ total += $1 } END { print region, total + 0 }' \
    "$UGPSM_DATAID.amounts" >"$UGPSM_DATAID.total"
