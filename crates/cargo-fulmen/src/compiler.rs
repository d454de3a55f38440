//! Checks for a C++20 compiler before the slow download and build start.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};

use crate::config::Config;
use crate::flags::Platform;

/// Repeats the check in libtorch's headers, and includes a standard header that is new in C++20.
const CXX20_TEST_SOURCE: &str = "#if __cplusplus < 202002L\n#error\n#endif\n#include <version>\n";

const INSTALL_HINT: &str = if cfg!(target_os = "macos") {
    "run `xcode-select --install`"
} else {
    "install g++ 11 or newer (on Debian and Ubuntu, `apt install g++`)"
};

/// Returns the compiler that tch's build script will use, with the `cc` crate's lookup order.
pub fn find(config: &Config, host: &Platform) -> Result<String> {
    let host_variable = format!("CXX_{}", host.triple);
    let names = [&host_variable, &host_variable.replace(['-', '.'], "_"), "HOST_CXX", "CXX"];
    let compiler = names.iter().find_map(|name| config.get_variable(name));
    let compiler = compiler.unwrap_or_else(|| "c++".to_owned());
    // The value is a path, which may have spaces, or a command line such as `ccache g++`.
    let command: Vec<&str> = if Path::new(&compiler).is_file() {
        vec![&compiler]
    } else {
        compiler.split_whitespace().collect()
    };
    let preprocess = |args: &[&str], source: &str| {
        let mut child = Command::new(command.first()?)
            .args(&command[1..])
            .args(args)
            .args(["-E", "-x", "c++", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .ok()?;
        // A compiler that rejects its arguments closes stdin early; its exit status reports that.
        let _ = child.stdin.take()?.write_all(source.as_bytes());
        child.wait().ok()?.success().then_some(())
    };
    if preprocess(&["-std=c++20"], CXX20_TEST_SOURCE).is_some() {
        return Ok(compiler);
    }
    ensure!(
        preprocess(&[], "").is_some(),
        "cannot run the C++ compiler `{compiler}`; {INSTALL_HINT}, or set CXX"
    );
    bail!("libtorch requires C++20, but `{compiler}` is too old; {INSTALL_HINT}, or set CXX")
}
