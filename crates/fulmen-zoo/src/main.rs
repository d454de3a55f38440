//! Trains and evaluates the built-in models.

fn main() -> std::process::ExitCode {
    fulmen_zoo::cli().run()
}
