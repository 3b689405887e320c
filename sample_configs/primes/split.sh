#!/bin/sh
# The start program prints the placement: here, eight ranges of numbers for any of two nodes.
mkdir "$UGPSM_GEN" || exit
echo FORMATID=0201
echo '*=Node1,Node2'
for index in 0 1 2 3 4 5 6 7; do
    echo "RANGE$index,*;$((index * 50000 + 1)),$((index * 50000 + 50000))"
done
