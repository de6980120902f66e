//! The `keelmq` binary.

fn main() -> std::process::ExitCode {
    keelmq::cli::main()
}
