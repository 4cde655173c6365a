# shellcheck shell=bash
_rankrun() {
    local words kind
    # COMP_WORDS is cut at each `:` too. The dot keeps a last word that is empty.
    # shellcheck disable=SC2162 # A backslash quotes here, as it will when the line is run.
    read -a words <<<"${COMP_LINE:0:COMP_POINT}."
    words[-1]=${words[-1]%.}
    COMPREPLY=()
    {
        read -r kind
        local word
        while IFS=$'\t' read -r word _; do printf -v "COMPREPLY[${#COMPREPLY[@]}]" %q "$word"; done
    } < <("${1/#\~/$HOME}" --complete "${words[@]:1}" 2>/dev/null)
    case $kind in
    files) compopt -o default ;;
    directories) compopt -o plusdirs ;;
    programs)
        compopt -o filenames
        mapfile -t -O ${#COMPREPLY[@]} COMPREPLY < <(compgen -c -- "$2")
        ;;
    esac
}
complete -F _rankrun rankrun
