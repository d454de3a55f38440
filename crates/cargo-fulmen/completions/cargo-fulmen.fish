# Completes `cargo fulmen`, in addition to cargo's completions.
function __cargo_fulmen_using_subcommand
    set -l words (commandline -opc)
    test "$words[2]" = fulmen -a "$words[3]" = "$argv[1]"
end
complete -c cargo -n __cargo_fulmen_using_subcommand -f -a '{{commands}}'
complete -c cargo -n '__cargo_fulmen_using_subcommand setup' -f -l cpu -l cuda
complete -c cargo -n '__cargo_fulmen_using_subcommand setup' -x -l libtorch -a '{{versions}}'
complete -c cargo -n '__cargo_fulmen_using_subcommand new' -r -l git -l path
complete -c cargo -n '__cargo_fulmen_using_subcommand completions' -f -a 'bash zsh fish'
