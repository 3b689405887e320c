#!/bin/sh
# Logs each event, with the summary from standard input. Replace the log with mail or a pager.
case "$GRIDTUI_EVENT/$GRIDTUI_STATE" in
end/succeeded) exit 0 ;;
esac
{
    echo "== $GRIDTUI_EVENT: job $GRIDTUI_ID for $GRIDTUI_BUSINESS_DATE"
    cat
} >>notifications.log
