#!/bin/sh
# One round of N tasks:  qsubarray ./squares.sh 100
echo "TUTHPCLIB4D:submit:${1:-10}"
read -r index
if [ "$index" -ge 0 ]; then
    echo "$index squared is $((index * index))"
fi
