# Completes `cargo fulmen`, and delegates all other commands to cargo's completion function.
if ! declare -F _cargo >/dev/null && declare -F _completion_loader >/dev/null; then
    _completion_loader cargo
fi

_cargo_fulmen() {
    local words=
    if [[ ${COMP_WORDS[1]} == fulmen ]] && ((COMP_CWORD >= 2)); then
        case $COMP_CWORD:${COMP_WORDS[2]}:${COMP_WORDS[COMP_CWORD - 1]} in
        2:*) words="{{commands}}" ;;
        *:setup:--libtorch) words="{{versions}}" ;;
        *:setup:*) words="--cpu --cuda --libtorch" ;;
        *:new:--git | *:new:--path) return ;;
        *:new:*) words="--git --path" ;;
        *:completions:*) words="bash zsh fish" ;;
        *) local COMP_LINE=${COMP_LINE/ fulmen/} COMP_POINT=$((COMP_POINT - 7)) \
            COMP_CWORD=$((COMP_CWORD - 1)) COMP_WORDS=("${COMP_WORDS[0]}" "${COMP_WORDS[@]:2}") ;;
        esac
    fi
    if [[ $words ]]; then
        COMPREPLY=($(compgen -W "$words" -- "${COMP_WORDS[COMP_CWORD]}"))
    elif declare -F _cargo >/dev/null; then
        _cargo "$@"
    fi
}
complete -o default -F _cargo_fulmen cargo
