# Completion for bash. Commands, options and choices come from the program's own help, and models from its list.
# Anything else is a file.
_ridge() {
    # Bash's own words also end at : and =, so the line is split afresh.
    local ridge=${1/#\~/$HOME} line=${COMP_LINE:0:COMP_POINT} before words
    read -ra before <<<"${line% *}"
    local word=${line##* } command=${before[1]-help} previous=${before[${#before[@]} - 1]}
    [[ $word != --*=* ]] || previous=${word%%=*} word=${word#*=}

    if [ "$command" = help ]; then
        words=$("$ridge" help | awk '/^  [a-z]/ { print $1 }')
    elif [[ $word == -* ]]; then
        words=$("$ridge" help "$command" 2>/dev/null | awk '/^  --/ { print $1 }')
    elif [ "$previous" = "$command" ] && "$ridge" help "$command" 2>/dev/null | grep -q '^Usage: .*MODEL'; then
        words=$("$ridge" list 2>/dev/null | awk '$NF == "ready" { print $1 }')
    else
        words=$("$ridge" help "$command" 2>/dev/null |
            awk -v option="$previous" '$1 == option && $2 ~ /\|/ { gsub(/\|/, " ", $2); print $2 }')
    fi
    # shellcheck disable=SC2207 # macOS's bash has no mapfile, and no word has a space
    COMPREPLY=($(compgen -W "$words" -- "$word"))
    COMPREPLY=("${COMPREPLY[@]#"${word%"$2"}"}") # bash replaces only its own word
}

complete -o default -F _ridge ridge
