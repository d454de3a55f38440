# Completes `cargo fulmen`. Cargo's completion script looks this function up by name.
_cargo-fulmen() {
    case $CURRENT:$words[2]:$words[CURRENT-1] in
    2:*) compadd -- {{commands}} ;;
    *:setup:--libtorch) compadd -- {{versions}} ;;
    *:setup:*) compadd -- --cpu --cuda --libtorch ;;
    *:new:--git | *:new:--path) _files -/ ;;
    *:new:*) compadd -- --git --path ;;
    *:completions:*) compadd -- bash zsh fish ;;
    *) words[1]=cargo; _cargo ;;
    esac
}
