# Completion for bash. Commands, options and choices come from the program's own help; anything else is a file.
_ridge() {
    local ridge=$1 word=$2 previous=$3 command=${COMP_WORDS[1]} words
    if [ "$COMP_CWORD" = 1 ] || [ "$command" = help ]; then
        words=$("$ridge" help | awk '/^  [a-z]/ { print $1 }')
    elif [[ $word == -* ]]; then
        words=$("$ridge" help "$command" 2>/dev/null | awk '/^  --/ { print $1 }')
    else
        words=$("$ridge" help "$command" 2>/dev/null |
            awk -v option="$previous" '$1 == option && $2 ~ /^[a-z0-9_|]+\|[a-z0-9_]+$/ { gsub(/\|/, " ", $2); print $2 }')
    fi
    # shellcheck disable=SC2207 # macOS's bash has no mapfile, and no word has a space
    COMPREPLY=($(compgen -W "$words" -- "$word"))
}

complete -o default -F _ridge ridge
