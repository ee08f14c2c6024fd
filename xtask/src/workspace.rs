//! The checkout, and what cargo builds from it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

const JSON: &str = "--message-format=json-render-diagnostics";

/// Both paths are canonical, so they mean the same inside the virtual machine.
pub struct Workspace {
    pub root: PathBuf,
    pub target: PathBuf,
}

impl Workspace {
    pub fn locate() -> Result<Self> {
        let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").context("run this as `cargo xtask`")?);
        let sh = Shell::new()?;
        let metadata = cmd!(sh, "cargo metadata --no-deps --format-version=1 --manifest-path {package}/Cargo.toml");
        let metadata: Value = serde_json::from_str(&metadata.read()?)?;
        let directory = |key: &str| -> Result<PathBuf> {
            let path = metadata[key].as_str().with_context(|| format!("cargo metadata gave no {key}"))?;
            fs::create_dir_all(path)?;
            Ok(fs::canonicalize(path)?)
        };
        Ok(Self { root: directory("workspace_root")?, target: directory("target_directory")? })
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root.join(relative)
    }

    /// A shell in the root of the checkout.
    pub fn shell(&self) -> Result<Shell> {
        let sh = Shell::new()?;
        sh.change_dir(&self.root);
        sh.set_var("CARGO_TARGET_DIR", &self.target);
        Ok(sh)
    }

    /// Builds the release binary, and returns it. It is static, and the one that is tested, measured and shipped.
    pub fn build_ptagent(&self) -> Result<PathBuf> {
        let sh = self.shell()?;
        // Only the final link differs, so the dependencies are those of any release build.
        let build = cmd!(sh, "cargo rustc {JSON} --release --package ptagent --bin ptagent");
        messages(build.args(["--", "-Ctarget-feature=+crt-static"]))?.file("bin", "ptagent")
    }
}

/// Runs a cargo build and returns the main file of each of its targets, by name.
pub fn artifacts(build: Cmd) -> Result<Artifacts> {
    messages(build.arg(JSON))
}

fn messages(build: Cmd) -> Result<Artifacts> {
    let shown = build.to_string();
    let mut build = Command::from(build);
    // `cargo run` has set these for xtask. ring's build script would take them for a change, and compile all again.
    for (name, _) in env::vars_os() {
        if ["CARGO_MANIFEST_", "CARGO_PKG_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            build.env_remove(name);
        }
    }
    let output = build.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "`{shown}` failed");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    Ok(Artifacts(messages.collect::<Result<_, _>>()?))
}

/// The messages of one cargo build.
pub struct Artifacts(Vec<Value>);

impl Artifacts {
    /// The file built for the target `name` of this `kind`, such as `bin` or `test`.
    pub fn file(&self, kind: &str, name: &str) -> Result<PathBuf> {
        let file = self
            .0
            .iter()
            .filter(|message| message["target"]["kind"][0] == kind && message["target"]["name"] == name)
            .find_map(|message| message["filenames"][0].as_str())
            .with_context(|| format!("cargo built no {kind} target named `{name}`"))?;
        Ok(fs::canonicalize(file)?)
    }
}
