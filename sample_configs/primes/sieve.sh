#!/bin/bash
# A subjob finds its data id and its info in the environment.
set -eo pipefail  # otherwise only the last command's failure would count
echo "looking from $UGPSM_DATAINFO to $UGPSM_DATAINFO02"
seq "$UGPSM_DATAINFO" "$UGPSM_DATAINFO02" | factor | awk 'NF == 2 { print $2 }' \
    >"$UGPSM_GEN/$UGPSM_DATAID.primes"
