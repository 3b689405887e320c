#!/bin/sh
# Fits a trend to one product's weekly sales, or publishes it. The info is the number of weeks.
product=$UGPSM_DATAID weeks=$UGPSM_DATAINFO
if [ "$1" = fit ]; then
    awk -v weeks="$weeks" -v seed="$(echo "$product" | cksum)" 'BEGIN {
        srand(seed % 65536)
        for (x = 1; x <= weeks; x++) { y = 900 + 8 * x + 60 * rand(); sx += x; sy += y; sxx += x * x; sxy += x * y }
        slope = (weeks * sxy - sx * sy) / (weeks * sxx - sx * sx)
        printf "%.0f\n", (sy - slope * sx) / weeks + slope * (weeks + 1)
    }' > ".forecast-$product"
    seconds=0.$weeks
else
    seconds=0.3
fi
echo "$1 $product: $(cat ".forecast-$product") units next week"
# A real database would take about this long, and three times as long on SLOW_NODE.
sleep "$seconds"
if [ "$GRIDTUI_NODE" = "$SLOW_NODE" ]; then
    sleep "$seconds" && sleep "$seconds"
fi
