#compdef ridge
# Commands, options and choices come from the program's own help, and models from its list. Anything else is a file.
local -a found
local ridge=${~words[1]} previous=$words[CURRENT-1] help
if (( CURRENT == 2 )) || [[ $words[2] == help ]]; then
    found=(${(f)"$($ridge help | sed -nE 's/^  ([a-z]+) .*  +([^ ].*)/\1:\2/p')"})
    _describe command found
    return
fi
help=$($ridge help $words[2] 2>/dev/null)
compset -P 1 '--*=' && previous=${IPREFIX%=}
if [[ $PREFIX == -* ]]; then
    found=(${(f)"$(sed -nE 's/^  (--[^ ]+)( [^ ]+)?  +/\1:/p' <<<$help)"})
    _describe option found
    return
elif [[ $previous == $words[2] ]] && grep -q '^Usage: .*MODEL' <<<$help; then
    found=($($ridge list 2>/dev/null | awk '$NF == "ready" { print $1 }'))
else
    found=(${(s:|:)"$(awk -v option=$previous '$1 == option && $2 ~ /\|/ { print $2 }' <<<$help)"})
fi
compadd -a found || _files
