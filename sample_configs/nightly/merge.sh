#!/bin/sh
# The end program runs once every region has succeeded.
set -e
cd "closed/$GRIDTUI_BUSINESS_DATE"
cat ./*.total >report.txt
