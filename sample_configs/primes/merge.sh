#!/bin/sh
# The end program reads a line for each data id: the id, its state, its status and its node.
total=0
while read -r id _; do
    total=$((total + $(cat "$UGPSM_GEN/$id.count")))
done
echo "$total primes"
rm -r "$UGPSM_GEN"
