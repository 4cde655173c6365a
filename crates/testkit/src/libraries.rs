//! The C library and the Python package, as `tests/install-libraries` installs them.

use std::path::PathBuf;
use std::process::Command;

use crate::{Site, installed, require, tool};

impl Site {
    /// Gives this site the libraries, and says under which prefix. The checkout may be closed to other users.
    pub fn libraries(&self) -> Option<PathBuf> {
        let built = crate::built_binary().parent().unwrap().with_file_name("libraries");
        require("what tests/install-libraries builds", built.join("python/rankrun").exists())?;
        let prefix = self.root().join("libraries");
        if !prefix.exists() {
            let copy = r#"cp -rl "$0" "$1" 2>/dev/null || { rm -rf "$1"; cp -r "$0" "$1"; }"#;
            tool(Command::new("sh").args(["-c", copy]).arg(built).arg(&prefix));
        }
        Some(prefix)
    }

    /// The variable that lets any Python import the package: `site.rankrun(…).envs(site.python_package()?)`.
    pub fn python_package(&self) -> Option<[(&'static str, PathBuf); 1]> {
        Some([("PYTHONPATH", self.libraries()?.join("python"))])
    }

    /// What pkg-config says for the C library, with `options` such as `--static`, and the way to it at run time.
    pub fn c_library_flags(&self, options: &[&str]) -> Option<String> {
        let (mut command, directory) =
            (Command::new(installed("/usr/bin/pkg-config")?), self.libraries()?.join("lib"));
        command.env("PKG_CONFIG_PATH", directory.join("pkgconfig")).args(options);
        let flags = tool(command.args(["--define-prefix", "--cflags", "--libs", "rankrun"]));
        Some(format!("{} -Wl,-rpath,{}", flags.trim(), directory.display()))
    }
}
