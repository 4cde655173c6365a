//! rankrun in the place of other launchers, and inside schedulers. The real ones are the judges.

mod dynamic;
mod elastic;
mod join;
mod kubernetes;
mod mapping;
mod mpiexec;
mod secrets;
mod slurm;
mod torchrun;

/// The last line of what `churn` prints when nothing interrupts it.
fn digest(site: &testkit::Site, command: &str) -> String {
    site.rankrun(command).run().assert_ok().stdout().lines().last().unwrap().to_owned()
}
