#!/bin/sh
# Generates a week of one store's sales, and totals them. The info is: region, receipts a day, fault.
store=$UGPSM_DATAID region=${UGPSM_DATAINFO:-east} receipts=${UGPSM_DATAINFO02:-2000}
printf '\033[1m%s\033[0m (%s): %s receipts a day\n' "$store" "$region" "$receipts"

for day in Mon Tue Wed Thu Fri Sat Sun; do
    # A simulated fault occurs only once, so a rerun succeeds.
    if [ "$day" = Wed ] && [ -n "$UGPSM_DATAINFO03" ] && mkdir ".struck-$store" 2>/dev/null; then
        case $UGPSM_DATAINFO03 in
        locked) printf '\033[31merror:\033[0m table receipts_%s is locked\n' "$region" && exit 3 ;;
        leak)
            # Grows by 2 MB a second, up to about 120 MB.
            awk 'BEGIN {
                for (page = "x"; length(page) < 2 ^ 21;) page = page page
                for (n = 1; n <= 60; n++) { cache[n] = n page; print "cached " n " receipt pages"; system("sleep 1") }
            }'
            ;;
        *) printf '\033[31merror:\033[0m the till export ends in the middle of a record\n' && exit 65 ;;
        esac
    fi
    awk -v day="$day" -v receipts="$receipts" -v seed="$(echo "$store$day" | cksum)" 'BEGIN {
        srand(seed % 65536)
        for (n = 0; n < receipts; n++) { sale = 2 + 90 * rand() ^ 3; sum += sale; if (sale > top) top = sale }
        printf "%s  \033[32m%10.2f\033[0m  mean %5.2f  largest %5.2f\n", day, sum, sum / receipts, top
    }'
    # A real database would take about this long.
    sleep "0.$((5 + receipts % 5))"
done
echo "closed the week for $store"
