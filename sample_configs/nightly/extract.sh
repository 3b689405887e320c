#!/bin/sh
# Splits sales-DATE.csv, whose lines are REGION,AMOUNT, into a file for each region.
set -e
directory="closed/$GRIDTUI_BUSINESS_DATE"
mkdir -p "$directory"
for region in EAST WEST; do
    sed -n "s/^$region,//p" "sales-$GRIDTUI_BUSINESS_DATE.csv" >"$directory/$region.amounts"
done
