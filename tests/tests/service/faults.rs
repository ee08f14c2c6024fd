//! What goes wrong around the agent.

use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use ptagent_snapshot::BlobId;
use ptagent_tests::{Finished, Ptagent, Recording, Running, Signal, Test, tests, words};

use crate::support::{ENDLESS, event, eventually, files, held, metric, started, step, stepper, watch, whole_snapshots};

pub const TESTS: &[Test] = tests![
    sigkill_at_random_moments,
    a_full_disk_is_survived,
    a_target_that_dies_at_its_hit,
    a_closed_standard_output_is_survived,
    a_blocked_standard_output_is_survived,
];

const METRICS: &str = "127.0.0.1:9464";

/// The executable's code, as the process has it.
fn code(target: &Running) -> Vec<u8> {
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", target.pid())).unwrap();
    let mut range = maps.lines().find(|line| line.contains("r-xp")).unwrap().split([' ', '-']);
    let [start, end] = [(); 2].map(|()| u64::from_str_radix(range.next().unwrap(), 16).unwrap());
    let mut code = vec![0; (end - start) as usize];
    std::fs::File::open(format!("/proc/{}/mem", target.pid())).unwrap().read_exact_at(&mut code, start).unwrap();
    code
}

/// Half fall while it is arming, and half while it is saving, explaining and deleting as fast as it can.
fn sigkill_at_random_moments() {
    let kills = std::env::var("TEST_KILLS").map_or(30, |kills| kills.parse().unwrap());
    let (ptagent, mut target, mut random) = (Ptagent::software(), started("steady"), fastrand::Rng::with_seed(1));
    let (untouched, pid, out) = (code(&target), target.pid(), ptagent.path("ptagent-out"));
    let options = ["--json", "-p", &pid, "-t", "request:latency>1ms", "-t", "usdt:app:request", "--max-disk=100KiB"];
    let (mut arming, mut snapshots) = (Duration::ZERO, 0);
    for kill in 0..kills {
        if kill % 4 == 0 && out.exists() {
            // So that the programs are copied again.
            std::fs::remove_dir_all(&out).unwrap();
        }
        let (began, mut agent) = (Instant::now(), ptagent.start(&[&ENDLESS[..], &options].concat()));
        if kill % 2 == 0 {
            event(&mut agent, "armed");
            arming = began.elapsed();
            assert!(code(&target) != untouched);
            if kill % 4 == 2 {
                event(&mut agent, "snapshot");
            }
        }
        std::thread::sleep(if kill % 2 == 0 { Duration::from_millis(60) } else { arming }.mul_f64(random.f64()));
        agent.signal(Signal::KILL);
        agent.finish().expect_status(128 + 9);

        eventually("the probes to go", || (code(&target) == untouched).then_some(()));
        target.go();
        assert_eq!(target.wait_for("semaphore"), "semaphore 0", "kill {kill}");
        snapshots += whole_snapshots(&out).len();
        for path in files(&out) {
            let name = path.file_name().unwrap().to_str().unwrap();
            let is_whole = match name.split_once('.') {
                Some((_, "ptsnap")) => true,
                Some((_, "pftrace")) => path.with_extension("ptsnap").exists(),
                // The next run deletes it.
                _ if name.starts_with(".tmp") => true,
                _ => name == BlobId::of(&std::fs::read(&path).unwrap()).to_string(),
            };
            assert!(is_whole, "{path:?} is left by kill {kill}");
        }
    }
    assert!(snapshots > 0 && target.finish().expect_status(0).figures("calls")[0] > kills);
}

fn a_full_disk_is_survived() {
    let script = r#"mkdir ptagent-out && mount -t tmpfs -o size=32m tmpfs ptagent-out && exec "$@""#;
    let (ptagent, mut target) =
        (Ptagent::software().under(&["unshare", "--mount", "sh", "-c", script, "sh"]), stepper());
    let mut agent = watch(&ptagent, &target, &["-t", "request:latency>5ms", "--listen=9464"]);
    let out = std::path::PathBuf::from(format!("/proc/{}/cwd/ptagent-out", agent.pid()));
    step(&mut target);
    event(&mut agent, "snapshot");
    let contents = || Vec::from_iter(files(&out).into_iter().map(|path| (std::fs::read(&path).unwrap(), path)));
    let earlier = contents();

    std::fs::write(out.join("filler"), vec![1; 32 << 20]).unwrap_err();
    step(&mut target);
    eventually("the loss", || metric(METRICS, "ptagent_lost_total").filter(|&lost| lost == 1.0));
    std::fs::remove_file(out.join("filler")).unwrap();
    assert!(contents() == earlier);
    step(&mut target);
    assert_eq!(words(&event(&mut agent, "snapshot")["hot_path"])[0], "request");
    agent.signal(Signal::TERM);
    let summary = event(&mut agent, "summary");
    assert_eq!(["hits", "snapshots", "lost"].map(|name| summary[name].as_u64()), [3, 2, 1].map(Some));
    agent.finish().expect_error(3, &["No space left", "make room"]);
}

fn a_target_that_dies_at_its_hit() {
    for after in ["--after=0s", "--after=200ms"] {
        let (ptagent, mut target) = (Ptagent::software(), held("dies"));
        let mut agent = watch(&ptagent, &target, &["-t", "request:latency>5ms", after]);
        target.go();
        target.finish().expect_status(128 + 9);
        assert_eq!(words(&Recording::of(&mut agent).expect_hits(1)["hot_path"])[0], "request");
    }
}

/// Runs an agent whose output goes to a pipe that the script opens, until it has explained so many snapshots. Their
/// events are long, so that three fill the pipe.
fn with_output(script: &str, redirection: &str, snapshots: usize) -> Finished {
    let script = format!(r#"mkfifo pipe && {script} && exec "$@" {redirection}"#);
    let (ptagent, target) = (Ptagent::software().under(&["sh", "-c", &script, "sh"]), started("steady"));
    let (pid, name) = (target.pid(), format!("--pod={}", "x".repeat(30_000)));
    let mut agent =
        ptagent.start(&["--json", "--count=0", "--cooldown=50ms", "-p", &pid, "-t", "request", "--listen=9464", &name]);
    eventually("the traces", || ptagent.path(&format!("ptagent-out/{snapshots:04}.pftrace")).exists().then_some(()));
    let hits = metric(METRICS, "ptagent_hits_total").unwrap();
    eventually("more hits", || metric(METRICS, "ptagent_hits_total").filter(|&now| now > hits));
    agent.signal(Signal::TERM);
    let finished = agent.finish();
    assert!(whole_snapshots(&ptagent.path("ptagent-out")).len() >= snapshots);
    finished
}

fn a_closed_standard_output_is_survived() {
    with_output("exec 4<>pipe 3>pipe 4<&-", ">&3", 3).expect_error(3, &["standard output", "Broken pipe"]);
}

fn a_blocked_standard_output_is_survived() {
    with_output("exec 3<>pipe", ">&3", 6).expect_error(3, &["standard output", "nothing is reading"]);
    with_output("exec 3<>pipe", ">&3 2>&3", 6).expect_status(3);
}
