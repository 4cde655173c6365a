//! The keeper's side: it puts the layer where ranks find it, and gives their processes the commands.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::control::{self, Reply, Status};

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/layer.so"));
/// How long processes may take to stop MPI's calls. One that is stopped by a signal never does.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long they may take to close or open a device.
const DEVICE_TIMEOUT: Duration = Duration::from_secs(120);

/// The layer's files on one host. They are in the session directory, and so in every snapshot.
#[derive(Debug)]
pub struct Directory(PathBuf);

impl Directory {
    /// The directory within `session`, whether or not it exists.
    pub fn within(session: &Path) -> Self {
        Self(session.join("fabric"))
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the directory, with the layer in it.
    pub fn create(&self) -> io::Result<()> {
        let library = self.0.join("librankrun-fi.so");
        fs::create_dir(&self.0)?;
        fs::write(&library, LIBRARY)?;
        // libfabric takes one provider from each file, and the layer has two.
        std::os::unix::fs::symlink(library, self.0.join("librankrun-tcp-fi.so"))
    }

    /// Sets the variables for the real provider, from the next time that a process loads it.
    pub fn choose(&self, settings: &[(String, String)]) -> io::Result<()> {
        let lines = String::from_iter(settings.iter().map(|(name, value)| format!("{name}={value}\n")));
        self.replace(control::SETTINGS, lines.as_bytes())
    }

    /// The network that a process here has last opened, as in `verbs on mlx5_0`, or why it could not. `None` if none has tried.
    pub fn network(&self) -> Option<Result<String, String>> {
        let reply = decode(&fs::read(self.0.join(control::NETWORK)).ok()?)?;
        Some(reply.map(|network| String::from_utf8_lossy(&network).into_owned()))
    }

    /// Keeps MPI from the network, and says how far the traffic is from rest. It is repeated until the job's is at rest.
    pub fn drain(&self) -> io::Result<Status> {
        File::create(self.0.join(control::PAUSED))?;
        let mut lines = self.ask(control::DRAIN, DRAIN_TIMEOUT)?.concat();
        // Only now, when no endpoint can be closed.
        lines.extend(fs::read(self.0.join(control::RETIRED)).unwrap_or_default());
        String::from_utf8_lossy(&lines)
            .lines()
            .map(|line| parse(line).ok_or(ErrorKind::InvalidData.into()))
            .sum()
    }

    /// Has the processes give up their devices.
    pub fn close(&self) -> io::Result<()> {
        self.ask(control::CLOSE, DEVICE_TIMEOUT).map(drop)
    }

    /// Has them take the network that was [chosen](Self::choose), in place of any that they have. Gives the names of their
    /// endpoints, for [`Self::join`] on every host.
    pub fn open(&self) -> io::Result<Vec<u8>> {
        self.replace(control::RETIRED, &[])?;
        Ok(self.ask(control::OPEN, DEVICE_TIMEOUT)?.concat())
    }

    /// Gives them the `names` of all hosts' endpoints. They are connected when the job is [drained](Self::drain) again.
    pub fn join(&self, names: &[u8]) -> io::Result<()> {
        self.replace(control::NAMES, names)?;
        self.ask(control::JOIN, DEVICE_TIMEOUT).map(drop)
    }

    /// Lets MPI go on. It waits for no reply: a process that has not answered `drain` finds this command behind that.
    pub fn resume(&self) -> io::Result<()> {
        let _ = fs::remove_file(self.0.join(control::PAUSED));
        self.tell(control::RESUME).map(drop)
    }

    fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        fs::write(self.0.join("new"), bytes)?;
        fs::rename(self.0.join("new"), self.0.join(name))
    }

    fn tell(&self, command: u8) -> io::Result<Vec<UnixStream>> {
        let (directory, mut told) = (File::open(&self.0)?, Vec::new());
        // A socket's address has room for a short path only.
        for entry in fs::read_dir(format!("/proc/self/fd/{}", directory.as_raw_fd()))? {
            let path = entry?.path();
            if path.extension().is_some_and(|ending| ending == control::SOCKET) {
                match UnixStream::connect(path).and_then(|mut it| it.write_all(&[command]).map(|()| it)) {
                    Ok(process) => told.push(process),
                    Err(error) if has_ended(&error) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(told)
    }

    /// Waits for all replies, even after a bad one, so that no process is still at work when the next command comes.
    fn ask(&self, command: u8, timeout: Duration) -> io::Result<Vec<Vec<u8>>> {
        let (deadline, mut replies) = (Instant::now() + timeout, Vec::new());
        for mut process in self.tell(command)? {
            let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
            let mut reply = Vec::new();
            process.set_read_timeout(Some(left))?;
            match process.read_to_end(&mut reply) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Err(io::Error::new(
                        ErrorKind::TimedOut,
                        "a rank's libfabric layer does not answer",
                    ));
                }
                Err(error) if !has_ended(&error) => return Err(error),
                _ => replies.extend(decode(&reply)),
            }
        }
        replies.into_iter().map(|reply| reply.map_err(io::Error::other)).collect()
    }
}

fn has_ended(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset};
    matches!(error.kind(), ConnectionRefused | ConnectionReset | BrokenPipe)
}

fn decode(bytes: &[u8]) -> Option<Reply> {
    let (&mark, rest) = bytes.split_first()?;
    Some(if mark == b'+' { Ok(rest.into()) } else { Err(String::from_utf8_lossy(rest).into_owned()) })
}

fn parse(line: &str) -> Option<Status> {
    let numbers: Vec<u64> = line.split(' ').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    let [endpoints, busy, sent, received] = numbers.try_into().ok()?;
    Some(Status { endpoints, busy, sent, received })
}
