//! Draws machines, hostfiles and command lines, and compares each rank's host and CPUs with those that the real
//! launchers give it.
//!
//! The launchers run for real, in a network of their own, where the remote shell only takes another host's name. hwloc
//! tells them of the machine, and `any_cpus.c` notes what they bind to. rankrun plans for the same with `--dry-run`.
//!
//! `RANKRUN_SEEDS` says how many lines each test draws, and `RANKRUN_SEED` where they begin.

mod lines;
mod machines;

use std::path::Path;

use plan::CpuSet;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use testkit::{Site, installed, peer, require_root};

use self::lines::Line;
use self::machines::Machine;

const SHOW: &str =
    r#"echo "= ${OMPI_COMM_WORLD_RANK:-$PMI_RANK} $(hostname) $(cat "$BINDINGS/$$" 2>/dev/null)""#;
const REMOTE_SHELL: &str = r#"while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift; exec unshare --uts sh -c "hostname $host; $*""#;
/// Open MPI 5's daemons do not connect over loopback.
const NETWORK: &str =
    "printf 'link set lo up\nlink add eth0 up type veth\naddr add 192.0.2.1/24 dev eth0' | ip -batch -";
const FOR_PEERS: &str = "HWLOC_XMLFILE=$PWD/machine.xml HWLOC_THISSYSTEM=1 LD_PRELOAD=$WORK/any_cpus BINDINGS=$PWD \
    TMPDIR=$PWD OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_plm_rsh_agent=$WORK/remote \
    PRTE_MCA_plm_ssh_agent=$WORK/remote HYDRA_LAUNCHER_EXEC=$WORK/remote HYDRA_IFACE=lo";

/// The host and the CPUs of each rank.
type Map = Vec<(String, CpuSet)>;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// `launcher` is the real one's command, and `imitated` its name in `RANKRUN_MPIEXEC`.
fn compare(launcher: &str, imitated: &str, seeds: u64, draw: fn(&mut SmallRng, &Machine) -> Line) {
    let site = Site::local();
    site.write_script("show", SHOW);
    site.write_script("remote", REMOTE_SHELL);
    site.build_plain("programs/any_cpus.c", "-shared -fPIC");
    let (first, seeds) = (setting("RANKRUN_SEED", 1), setting("RANKRUN_SEEDS", seeds));
    let (mut compared, mut differences) = (0, String::new());
    for seed in first..first + seeds {
        let (random, directory) = (&mut SmallRng::seed_from_u64(seed), site.path(&seed.to_string()));
        let machine = Machine::draw(random, &directory);
        let line = draw(random, &machine);
        line.files.iter().for_each(|(name, text)| std::fs::write(directory.join(name), text).unwrap());
        let run = |command: &str| {
            let inside =
                format!("{NETWORK}; hostname {}; {} {command} {}", line.head, line.variables, line.words);
            let isolated = "unshare --net --uts --pid --fork --kill-child --mount-proc sh -c \"$0\"";
            site.shell(&format!("export WORK=$PWD; cd {seed}; {isolated} </dev/null")).args([inside]).run()
        };
        // What the real one refuses is no reference. Now and then it hangs or dies after its ranks have ended.
        let theirs = run(&format!("{FOR_PEERS} timeout -s KILL 5 {launcher}"));
        let expected = shown(&theirs.stdout(), &machine);
        if theirs.status() == Some(0) && !expected.is_empty() {
            compared += 1;
            let ours = run(&format!(
                "RANKRUN_MPIEXEC={imitated} rankrun mpiexec --dry-run --json --topology system"
            ));
            let planned = (ours.status() == Some(0) && ours.stderr().is_empty())
                .then(|| planned(&ours.json(), &machine));
            if planned.as_ref() != Some(&expected) {
                let ours = planned.map_or(ours.stderr().into(), |map| describe(&map));
                differences += &format!(
                    "seed {seed}: {}\n{line}\n  real: {}\n  ours: {ours}\n",
                    machine.name,
                    describe(&expected)
                );
            }
        }
        if theirs.status() != Some(0) {
            println!(
                "seed {seed} is refused: {}",
                theirs.stderr().lines().find(|it| !it.starts_with('-')).unwrap_or("")
            );
        }
        std::fs::remove_dir_all(directory).unwrap();
    }
    println!("{imitated} ran {compared} of {seeds} lines");
    assert!(differences.is_empty(), "{differences}");
    assert!(compared >= seeds / 3, "{launcher} ran only {compared} of {seeds} lines");
}

fn shown(output: &str, machine: &Machine) -> Map {
    let rank = |line: &str| {
        let words = Vec::from_iter(line.strip_prefix("= ")?.split(' '));
        let cpus = Some(words[2].parse::<CpuSet>().unwrap()).filter(|cpus| !cpus.is_empty());
        let cpus = machine.cpus.iter().filter(|&cpu| cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu)));
        Some((words[0].parse::<u32>().unwrap(), (words[1].to_owned(), cpus.collect())))
    };
    std::collections::BTreeMap::from_iter(output.lines().filter_map(rank)).into_values().collect()
}

fn planned(json: &serde_json::Value, machine: &Machine) -> Map {
    let rank = |rank: &serde_json::Value| {
        let cpus = rank["cpus"].as_str().map_or(machine.cpus.clone(), |cpus| cpus.parse().unwrap());
        (rank["host"].as_str().unwrap().to_owned(), cpus)
    };
    json["ranks"].as_array().unwrap().iter().map(rank).collect()
}

fn describe(map: &Map) -> String {
    Vec::from_iter(map.iter().map(|(host, cpus)| format!("{host}:{cpus}"))).join(" ")
}

fn text(path: &Path) -> String {
    path.display().to_string()
}

#[test]
fn open_mpi_4_maps_ranks_and_binds_alike() {
    let (Some(()), Some(real)) = (require_root(), installed("/usr/bin/mpirun.openmpi")) else { return };
    compare(&text(&real), "openmpi4", 40, lines::open_mpi_4);
}

#[test]
fn open_mpi_5_maps_ranks_and_binds_alike() {
    let (Some(()), Some(real)) = (require_root(), peer("openmpi5/bin/mpirun")) else { return };
    compare(&text(&real), "openmpi5", 40, lines::open_mpi_5);
}

#[test]
fn hydra_places_and_binds_alike() {
    let (Some(()), Some(real)) = (require_root(), peer("mpich5/bin/mpiexec")) else { return };
    compare(&text(&real), "hydra", 30, lines::hydra);
}

#[test]
fn intel_mpi_pins_alike() {
    let (Some(()), Some(root)) = (require_root(), peer("intelmpi")) else { return };
    let launcher = format!("env I_MPI_ROOT={0} PATH={0}/bin:$PATH mpiexec.hydra", root.display());
    compare(&launcher, "intel", 20, lines::intel);
}
