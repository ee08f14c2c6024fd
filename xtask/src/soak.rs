//! Leaves the agent on a program whose threads and processes come and go, under a storm of hits, and checks that nothing
//! grows and no hit goes missing.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::host;
use crate::workspace::Workspace;

const SNAPSHOTS_A_MINUTE: u64 = 50;
/// The first hit after each of these becomes a snapshot, and the rest of the storm is suppressed.
const COOLDOWN: &str = "1s";
/// Small enough to be full for most of the run.
const MAX_DISK: u64 = 24 << 20;
const SAMPLES: u32 = 100;
/// They come first, since each replaces the session, and with it whatever that had leaked.
const RELOADS: u32 = 10;
/// How far the last quarter's floor may be above the second's.
const SLACK: [(&str, f64); 2] = [("anonymous memory", 4e6), ("the number of descriptors", 8.0)];

#[derive(clap::Args)]
pub struct Args {
    /// How long to run; it takes a minute to settle
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(4..))]
    minutes: u32,
}

fn configure(directory: &Path, version: u32) -> Result<()> {
    Ok(std::fs::write(
        directory.join("agent.toml"),
        format!("trigger = ['request:latency>2ms', 'other:tid>{}']", version % 2),
    )?)
}

fn scrape(port: u16) -> Result<String> {
    let (mut agent, mut text) =
        (TcpStream::connect(("127.0.0.1", port)).context("the agent has ended")?, String::new());
    agent.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
    agent.read_to_string(&mut text)?;
    Ok(text)
}

fn metric(text: &str, name: &str) -> Result<f64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok());
    value.with_context(|| format!("the agent gave no {name}"))
}

fn disk_bytes(sh: &Shell, directory: &Path) -> Result<u64> {
    // Under the lock, no file comes or goes while it counts.
    let out = directory.join("out");
    let listing = host::as_root(sh)?.arg("flock").arg(&out).args(["du", "-sB1"]).arg(&out).quiet().read()?;
    Ok(listing.split('\t').next().unwrap_or_default().parse()?)
}

/// Work in hand comes and goes, and a leak raises the floor.
fn floor(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::INFINITY, f64::min)
}

pub fn run(workspace: &Workspace, args: &Args) -> Result<()> {
    let sh = &workspace.shell()?;
    let ptagent = std::env::var_os("TEST_PTAGENT").map_or_else(|| workspace.build_ptagent(), |path| Ok(path.into()))?;
    let scratch = tempfile::tempdir()?;
    let directory = scratch.path();
    cmd!(sh, "cc -O2 -g -pthread -o {directory}/daemon tests/workloads/service/daemon.c").run()?;
    let result = soak(sh, &ptagent, directory, args.minutes);
    host::as_root(sh)?.args(["rm", "-rf"]).arg(directory.join("out")).quiet().run()?;
    result
}

fn soak(sh: &Shell, ptagent: &Path, directory: &Path, minutes: u32) -> Result<()> {
    configure(directory, 0)?;
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let options = format!("--json --count=0 --cooldown={COOLDOWN} --max-disk={MAX_DISK}B --listen={port}");
    let command = host::as_root(sh)?.arg(ptagent).args(options.split(' '));
    let mut command = Command::from(command.args(["-o", "out", "--config=agent.toml", "--", "./daemon", "churns"]));
    // The workload ends, and the agent with it, when this process closes its input.
    command.current_dir(directory).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut agent = command.stderr(File::create(directory.join("log"))?).spawn()?;
    let lines = BufReader::new(agent.stdout.take().context("there is no pipe")?).lines().map_while(Result::ok);
    let mut events = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
    let log = || std::fs::read_to_string(directory.join("log")).unwrap_or_default();
    let workload = events.next().and_then(|armed| armed["pids"][0].as_i64()).with_context(log)?;
    let pid = procfs::process::Process::new(workload as i32)?.stat()?.ppid;
    let reader = std::thread::spawn(move || {
        events
            .fold((0, Value::Null), |(explained, _), event| (explained + u64::from(event["trace"].is_string()), event))
    });

    let (began, mut series, mut disk) = (Instant::now(), [const { Vec::new() }; 2], 0);
    for sample in 1..=SAMPLES {
        std::thread::sleep((Duration::from_secs(60) * minutes * sample / SAMPLES).saturating_sub(began.elapsed()));
        let (text, bytes) = (scrape(port).with_context(log)?, disk_bytes(sh, directory)?);
        // The rings are left out: their size is fixed, but they become resident as they fill.
        let memory = procfs::process::Process::new(pid)?.status()?.rssanon.unwrap_or_default() as f64 * 1024.0;
        let descriptors = metric(&text, "ptagent_open_descriptors")?;
        series.iter_mut().zip([memory, descriptors]).for_each(|(values, value)| values.push(value));
        disk = bytes.max(disk);
        if sample % 10 == 0 {
            let (seconds, snapshots) = (began.elapsed().as_secs(), metric(&text, "ptagent_snapshots_total")?);
            let [memory, disk] = [memory / 1e6, bytes as f64 / 1e6];
            println!(
                "{seconds:5} s: {snapshots} snapshots, {memory:.1} MB, {descriptors} descriptors, {disk:.1} MB on disk"
            );
        }
        if sample <= RELOADS {
            configure(directory, sample)?;
            host::as_root(sh)?.args(["sh", "-c", "kill -HUP $0", &pid.to_string()]).quiet().run()?;
        }
    }
    let reloads = metric(&scrape(port)?, "ptagent_reloads_total")?;
    let status = agent.wait()?;
    let (explained, summary) = reader.join().expect("the reader does not panic");
    println!("{summary}");

    let count = |name: &str| summary[name].as_u64().unwrap_or_default();
    let (snapshots, wanted) = (count("snapshots"), SNAPSHOTS_A_MINUTE * u64::from(minutes));
    let mut checks = vec![
        (status.success(), format!("the agent ends well: {status}")),
        (snapshots >= wanted && explained > 0, format!("{snapshots} snapshots of {wanted}, {explained} explained")),
        (
            count("hits") == snapshots + count("suppressed") + count("lost"),
            "hits = snapshots + suppressed + lost".into(),
        ),
        (reloads == f64::from(RELOADS), format!("{reloads} reloads")),
        (disk <= MAX_DISK, format!("at most {disk} bytes on disk, of {MAX_DISK}")),
    ];
    for (values, (name, slack)) in series.iter().zip(SLACK) {
        let quarters = Vec::from_iter(values.chunks(values.len() / 4).map(floor));
        checks.push((quarters[3] <= quarters[1] + slack, format!("{name} is flat, by quarters: {quarters:?}")));
    }
    checks.iter().for_each(|(holds, claim)| println!("{}  {claim}", if *holds { "ok    " } else { "FAILED" }));
    ensure!(status.success(), "the agent said:\n{}", log());
    ensure!(checks.iter().all(|(holds, _)| *holds), "the soak failed");
    Ok(())
}
