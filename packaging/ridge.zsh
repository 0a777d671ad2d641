#compdef ridge
# Commands and options come from the program's own help; anything else is a file.
local -a found
if (( CURRENT == 2 )) || [[ $words[2] == help ]]; then
    found=(${(f)"$($words[1] help | sed -nE 's/^  ([a-z]+) .*  +([^ ].*)/\1:\2/p')"})
    _describe command found
elif [[ $PREFIX == -* ]]; then
    found=(${(f)"$($words[1] help $words[2] 2>/dev/null | sed -nE 's/^  (--[^ ]+)( [^ ]+)?  +/\1:/p')"})
    _describe option found
else
    _files
fi
