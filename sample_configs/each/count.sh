#!/bin/bash
# Writes NAME.counts for NAME.txt, with the commonest word first.
set -o pipefail  # otherwise only the last command's failure would count
tr -cs '[:alpha:]' '\n' < "$1" | tr '[:upper:]' '[:lower:]' | sort | uniq -c | sort -rn \
    > "$(basename "$1" .txt).counts"
