//! What a rank starts with: variables, directory, descriptors and signals.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use testkit::{Mpi, Site, require};

#[test]
fn every_rank_is_told_who_it_is_in_the_words_of_rankrun_pytorch_and_open_mpi() {
    let Some(site) = Site::cluster(2) else { return };
    for names in [
        "$RANKRUN_RANK $RANKRUN_SIZE $RANKRUN_LOCAL_RANK $RANKRUN_LOCAL_SIZE $RANKRUN_HOST",
        "$RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $(hostname)",
        "$OMPI_COMM_WORLD_RANK $OMPI_COMM_WORLD_SIZE $OMPI_COMM_WORLD_LOCAL_RANK $OMPI_COMM_WORLD_LOCAL_SIZE $(hostname)",
    ] {
        let outcome = site.rankrun("-H node2:2,node1").script(&format!("echo {names}")).run();
        outcome.assert_ok().assert_lines(["0 3 0 2 node2", "1 3 1 2 node2", "2 3 0 1 node1"]);
    }
    let outcome =
        site.rankrun("-H node2,node1").script("echo $MASTER_ADDR ${MASTER_PORT:?} ${RANKRUN_JOB:?}").run();
    let lines = outcome.assert_ok().lines();
    assert!(lines[0].starts_with("10.77.0.2 ") && lines[0] == lines[1], "{outcome}");
}

#[test]
fn awkward_variables_and_exported_functions_arrive_unchanged() {
    let Some(site) = Site::cluster(1) else { return };
    let odd = OsStr::from_bytes(b"a b\n'\"$x=\xff");
    let outcome = site.rankrun("-H node1 printenv ODD EMPTY").env("ODD", odd).env("EMPTY", "").run();
    assert_eq!(outcome.assert_ok().out, [odd.as_bytes(), b"\n\n"].concat());
    let script = r#"greet() { echo "hi $1"; }; export -f greet; rankrun -H head,node1 bash -c 'greet $RANK'"#;
    site.shell(script).run().assert_ok().assert_lines(["hi 0", "hi 1"]);
}

#[test]
fn variables_of_the_login_stay_behind_unless_x_names_them() {
    let Some(site) = Site::cluster(1) else { return };
    let login = [("HOSTNAME", "head"), ("DISPLAY", ":0"), ("SSH_AUTH_SOCK", "/tmp/agent")];
    let show =
        |options| site.rankrun(options).envs(login).script("echo $HOSTNAME,$DISPLAY,$SSH_AUTH_SOCK").run();
    show("-H node1").assert_ok().assert_stdout(",,\n");
    show("-H node1 -x DISPLAY").assert_ok().assert_stdout(",:0,\n");
}

#[test]
fn each_program_has_its_own_variables_and_directory() {
    let site = Site::local();
    site.write("sub/file", "");
    let show = "sh -c 'echo $RANK $A ${PWD##*/} $(basename $(pwd -P))'";
    let outcome =
        site.rankrun(&format!("-n 1 -x A=x=1 {show} : -n 1 -x A=2 --wdir sub {show}")).env("A", "0").run();
    outcome.assert_ok().assert_lines(["0 x=1 work work", "1 2 sub sub"]);
}

#[test]
fn the_path_that_x_gives_finds_the_program() {
    let site = Site::local();
    site.write_script("tools/solver", "echo solved");
    let path = format!("PATH={}", site.path("tools").display());
    site.rankrun("-x").args([&path, "solver"]).run().assert_ok().assert_stdout("solved\n");
}

#[test]
fn a_directory_that_was_entered_through_a_link_keeps_that_name() {
    let site = Site::local();
    let outcome = site.shell("mkdir real; ln -s real link; cd link; rankrun printenv PWD").run();
    outcome.assert_ok().assert_prints("/work/link\n");
}

#[test]
fn a_job_runs_from_an_empty_environment() {
    Site::local()
        .shell("exec env -i $(which rankrun) -n 2 echo hi")
        .run()
        .assert_ok()
        .assert_lines(["hi"; 2]);
}

#[test]
fn ranks_start_with_the_callers_signals_and_umask_and_no_stray_descriptors() {
    let Some(site) = Site::cluster(1) else { return };
    let (job, show) = ("rankrun -H head,node1", "grep -E 'Sig(Blk|Ign)|Umask' /proc/self/status");
    let callers = site.shell(&format!("umask 027; exec {show}")).run().lines();
    let ranks = site.shell(&format!("umask 027; trap '' CHLD; exec {job} {show}")).run();
    ranks.assert_ok().assert_lines(callers.iter().chain(&callers));
    // The streams, PMI's socket, and the directory that is being listed.
    let descriptors = site.shell(&format!("{job} ls /proc/self/fd")).run();
    assert_eq!(descriptors.assert_ok().lines().len(), 2 * 5, "{descriptors}");
}

#[test]
fn a_job_that_a_rank_starts_is_a_job_of_its_own() {
    let site = Site::local();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5] {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { continue };
        site.rankrun("-n 2 rankrun -n 3 ./hello").run().assert_ok().assert_lines(["ranks=3 sum=3"; 2]);
    }
    let ids = site
        .rankrun("sh -c 'printenv RANKRUN_JOB MASTER_PORT; rankrun printenv RANKRUN_JOB MASTER_PORT'")
        .run();
    assert!(ids.assert_ok().lines().windows(2).all(|pair| pair[0] != pair[1]), "{ids}");
    site.assert_nothing_left();
}

#[test]
fn a_job_inside_another_launchers_is_a_job_of_its_own() {
    let site = Site::local().unprivileged();
    for mpi in [Mpi::OpenMpi4, Mpi::Mpich4, Mpi::OpenMpi5] {
        let Some(()) = site.build(mpi, "workloads/hello.c") else { continue };
        for outer in ["mpirun.openmpi --bind-to none", "mpiexec.mpich"] {
            site.shell(&format!("{outer} -n 1 rankrun -n 3 ./hello"))
                .run()
                .assert_ok()
                .assert_stdout("ranks=3 sum=3\n");
        }
    }
}

#[test]
fn a_nodes_own_devices_win_and_slurms_task_variables_describe_the_rank() {
    let Some(site) = Site::cluster(2) else { return };
    site.write_script("scheduler", r#"exec ssh "$1" env CUDA_VISIBLE_DEVICES=${1#node} SLURM_PROCID=9 "$2""#);
    let head =
        [("CUDA_VISIBLE_DEVICES", "7"), ("SLURM_PROCID", "0"), ("SLURM_LOCALID", "0"), ("SLURM_NTASKS", "1")];
    let job = site.rankrun("-H node1:2,node2 --ssh ./scheduler").envs(head);
    let outcome = job.script("echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NTASKS $CUDA_VISIBLE_DEVICES").run();
    outcome.assert_ok().assert_lines(["0 0 3 1", "1 1 3 1", "2 0 3 2"]);
}

#[test]
fn gpus_that_are_named_by_uuid_stay_on_the_callers_host() {
    let Some(site) = Site::cluster(1) else { return };
    for (list, elsewhere) in [("GPU-5f2a,GPU-77c1", "unset"), ("MIG-90b3", "unset"), ("0,1", "0,1")] {
        let job = site.rankrun("-H head,node1").env("CUDA_VISIBLE_DEVICES", list);
        let outcome = job.script("echo $RANK ${CUDA_VISIBLE_DEVICES-unset}").run();
        outcome.assert_ok().assert_lines([format!("0 {list}"), format!("1 {elsewhere}")]);
    }
    let job = site.rankrun("-H node1").envs([("CUDA_VISIBLE_DEVICES", ""), ("PBS_JOBID", "1.server")]);
    job.script("echo ${CUDA_VISIBLE_DEVICES-unset}").run().assert_ok().assert_stdout("unset\n");
}

#[test]
fn all_ranks_of_a_job_get_one_key_for_omni_path_and_another_job_gets_another() {
    let Some(site) = Site::cluster(1) else { return };
    let keys = |options: &str| {
        let job = site.rankrun(&format!("-H head,node1 {options}"));
        let outcome = job.script("echo $OMPI_MCA_orte_precondition_transports $FI_OPX_UUID").run();
        let lines = outcome.assert_ok().lines();
        assert_eq!(lines[0], lines[1]);
        lines[0].split_once(' ').map(|(psm, opx)| (psm.to_owned(), opx.to_owned())).unwrap()
    };
    let ((psm, opx), other) = (keys(""), keys("-x FI_OPX_UUID=abc"));
    assert!(opx.len() == 32 && u128::from_str_radix(&opx, 16).is_ok(), "{opx}");
    assert_eq!(psm, format!("{}-{}", &opx[..16], &opx[16..]));
    assert!(other.0 != psm && other.1 == "abc", "{other:?}");
}

/// A site whose host is one that rankrun tunes for.
fn without_rdma_or_gpus() -> Option<Site> {
    let has = |path| std::fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_some());
    let has_hardware =
        has("/sys/class/infiniband") || has("/dev/dri") || std::fs::exists("/dev/nvidiactl").unwrap();
    require("a host without RDMA or GPUs", !has_hardware).map(|()| Site::local())
}

#[test]
fn dry_run_shows_the_tuning_that_ranks_get_and_no_tune_sets_none() {
    let Some(site) = without_rdma_or_gpus() else { return };
    let plan = site.rankrun("--dry-run --json env").run().json();
    let tuning = plan["tuning"].as_object().unwrap();
    assert!(tuning.contains_key("OMPI_MCA_mtl"), "{plan}");
    let [shown, tuned, untuned] =
        ["--dry-run env", "env", "--no-tune env"].map(|line| site.rankrun(line).run());
    for (name, value) in tuning {
        let setting = format!("{name}={}\n", value.as_str().unwrap());
        shown.assert_prints(&setting);
        tuned.assert_prints(&setting);
        assert_eq!(untuned.assert_ok().count(name), 0, "{untuned}");
    }
    assert_eq!(site.rankrun("--dry-run --json --no-tune env").run().json()["tuning"], serde_json::json!({}));
}

#[test]
fn tuning_leaves_the_users_variables_alone_and_adds_to_the_exclusions_in_files() {
    let Some(site) = without_rdma_or_gpus() else { return };
    let chosen = [("OMPI_MCA_btl", "self,tcp"), ("UCX_MODULES", "all")];
    let outcome = site.rankrun("printenv OMPI_MCA_btl UCX_MODULES").envs(chosen).run();
    outcome.assert_ok().assert_stdout("self,tcp\nall\n");
    site.write(".openmpi/mca-params.conf", "btl = ^tcp\n");
    let outcome = site.rankrun("printenv OMPI_MCA_btl").env("HOME", site.directory()).run();
    outcome.assert_ok().assert_stdout("^ofi,tcp\n");
}

#[test]
fn a_host_with_an_rdma_device_is_not_tuned_though_the_others_are() {
    let Some((site, _)) = Site::cluster(2).zip(without_rdma_or_gpus()) else { return };
    site.prepare("node2", "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0");
    let outcome = site.rankrun("-H node[1-2]").script("echo $RANKRUN_HOST${OMPI_MCA_mtl+ tuned}").run();
    outcome.assert_ok().assert_lines(["node1 tuned", "node2"]);
}

#[test]
fn paths_need_not_be_utf_8() {
    let Some(site) = Site::cluster(1) else { return };
    let script = r"mkdir $'caf\xe9' && cd $_ && cp /bin/pwd $'\xff' && cp $(which rankrun) . &&
        ./rankrun -H head,node1 --output logs ./$'\xff' && cat logs/rank-1.stdout";
    assert!(site.shell(script).run().assert_ok().out.ends_with(b"/caf\xe9\n"));
}
