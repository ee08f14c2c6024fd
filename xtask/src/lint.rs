//! The formatter, linter and type checker of every language in the checkout.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::cache;
use crate::ebpf::Toolchain;
use crate::host::{self, set_up};
use crate::workspace::Workspace;

const PLUGIN: &str = "--manifest-path=tests/vpt/plugin/Cargo.toml";
const DENY_WARNINGS: [&str; 2] = ["--", "-Dwarnings"];

/// Runs every check, even after one has failed.
pub fn run(workspace: &Workspace) -> Result<()> {
    let sh = &workspace.shell()?;
    host::install_packages(sh)?;
    let modules = ensure_node_modules(sh, workspace)?;

    let scripts = files(sh, &["*.sh", ".ci/run"])?;
    let mut checks = vec![
        cmd!(sh, "cargo fmt --all --check"),
        cmd!(sh, "cargo fmt {PLUGIN} --check"),
        cmd!(sh, "cargo clippy --workspace --exclude ptagent-ebpf --all-targets {DENY_WARNINGS...}"),
        Toolchain::ensure(sh)?.cargo(sh, workspace, "clippy")?.args(DENY_WARNINGS),
        cmd!(sh, "cargo clippy {PLUGIN} --locked --all-targets {DENY_WARNINGS...}"),
        // Without the features that tests and benchmarks turn on in dependencies.
        cmd!(sh, "cargo check"),
        cmd!(sh, "shellcheck {scripts...}"),
        cmd!(sh, "{modules}/.bin/tsc --project tests/perfetto --typeRoots {modules}/@types"),
        cmd!(sh, "{modules}/.bin/tsc --project tests/perfetto/tsconfig.page.json"),
        cmd!(sh, "{modules}/.bin/eslint --config tests/perfetto/eslint.config.js --max-warnings 0")
            .args(files(sh, &["*.js"])?)
            .env("NODE_PATH", &modules),
    ];
    // Each workload is a program of its own.
    for file in files(sh, &["tests/workloads/*.go"])? {
        // gofmt succeeds whatever it finds.
        checks.push(cmd!(sh, "bash -c 'gofmt $0 | diff -u $0 -' {file}"));
        checks.push(cmd!(sh, "go vet {file}"));
    }
    for file in files(sh, &["tests/workloads/*.rs"])? {
        checks.push(cmd!(sh, "rustfmt --edition 2024 --check {file}"));
    }
    for file in files(sh, &["tests/workloads/*.c", "tests/workloads/*.cc"])? {
        checks.push(cmd!(sh, "cppcheck --quiet --error-exitcode=1 --enable=warning,portability --inline-suppr {file}"));
    }

    let failures: Vec<_> = checks.iter().filter_map(|check| Some(check.run().err()?.to_string())).collect();
    ensure!(failures.is_empty(), "{} of {} checks failed:\n  {}", failures.len(), checks.len(), failures.join("\n  "));
    Ok(())
}

/// The files of the checkout, committed or not, that match any of git's `patterns`.
fn files(sh: &Shell, patterns: &[&str]) -> Result<Vec<String>> {
    let listed = cmd!(sh, "git ls-files -z --cached --others --exclude-standard -- {patterns...}").read()?;
    Ok(listed.split_terminator('\0').filter(|file| sh.path_exists(file)).map(String::from).collect())
}

fn ensure_node_modules(sh: &Shell, workspace: &Workspace) -> Result<PathBuf> {
    let [manifest, lock] =
        ["package.json", "package-lock.json"].map(|name| workspace.path("tests/perfetto").join(name));
    let entry = cache::ensure("js-linters", cache::contents(&lock)?, |entry| {
        sh.copy_file(&manifest, entry)?;
        sh.copy_file(&lock, entry)?;
        set_up(cmd!(sh, "npm ci --prefix {entry} --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error"))
    })?;
    Ok(entry.join("node_modules"))
}
