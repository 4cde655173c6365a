//! Calls the client library as its stdin says, so that a test decides what happens when.
//!
//! A line is `WHO VERB ARGUMENTS...`, where WHO is a rank or `*`. The rank answers `RANK VERB: OUTCOME`. With a URI as
//! its argument the program is a tool, and takes every line for its own.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use client::{HandlerId, HookError, HooksId, Job, Receiver, Sequel, Stall};

#[derive(Default)]
struct Held {
    stalls: Vec<Stall>,
    receivers: BTreeMap<String, Receiver>,
    hooks: BTreeMap<String, HooksId>,
    handlers: BTreeMap<String, HandlerId>,
}

fn main() -> Result<(), HookError> {
    let tool = std::env::args()
        .nth(1)
        .map(|uri| Job::attach(&uri).map_err(|error| error.to_string()))
        .transpose()?;
    let job = if let Some((job, _)) = &tool { job } else { Job::current()? };
    let (me, mut held) =
        (if tool.is_some() { "tool".into() } else { job.rank().to_string() }, Held::default());
    println!("{me} ready");
    for line in std::io::stdin().lines() {
        let line = line?;
        if let [who, words @ ..] = &line.split(' ').collect::<Vec<_>>()[..]
            && (*who == "*" || *who == me)
        {
            let outcome = obey(job, &mut held, words).unwrap_or_else(|error| format!("error: {error}"));
            println!("{me} {}: {outcome}", words[0]);
        }
    }
    Ok(())
}

fn obey(job: &Job, held: &mut Held, words: &[&str]) -> Result<String, HookError> {
    let (me, text) = (job.rank(), |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned());
    let shown = |message: client::Message| format!("{} from {}", text(&message.data), message.source);
    let millis = |word: &str| word.parse().ok().map(Duration::from_millis);
    match *words {
        ["facts"] => {
            let (size, host, hosts) = (job.size(), job.host_of(me)?, job.hosts());
            return Ok(format!("{size} {host} {hosts:?} {} {}", job.restarts(), job.is_launched()));
        }
        ["chatter", count] => (0..count.parse()?).for_each(|line: u32| println!("line {line:093}.")),
        ["touch", name] => std::fs::write(name, "")?,
        ["uri"] => return Ok(job.uri(me)?),
        ["exit", status] => std::process::exit(status.parse()?),
        ["put", key, value] => job.put(key, value.as_bytes())?,
        ["get", rank, key, timeout] => return Ok(text(&job.get(rank.parse()?, key, millis(timeout))?)),
        ["set", key, value] => job.store().set(key, value.as_bytes())?,
        ["await", key] => return Ok(text(&job.store().wait(key, Duration::MAX)?)),
        ["fence", ranks, collect, timeout] => {
            let ranks = ranks.split(',').map(str::parse).collect::<Result<Vec<_>, _>>().ok();
            job.fence(ranks.as_deref(), collect == "collect", millis(timeout))?
        }
        ["send", to, tag, data] => job.send(to.parse()?, tag.parse()?, data.as_bytes())?,
        ["start", to, tag, data] => drop(job.start_send(to.parse()?, tag.parse()?, &[data.as_bytes()])?),
        ["broadcast", tag, data] => job.broadcast(tag.parse()?, data.as_bytes())?,
        ["recv", tag, from, timeout] => {
            return Ok(shown(job.recv(tag.parse()?, from.parse().ok(), millis(timeout))?));
        }
        ["echo", tag] => {
            job.recv(tag.parse()?, None, None).and_then(|it| job.send(it.source, it.tag, &it.data))?
        }
        ["post", name, tag] => drop(held.receivers.insert(name.into(), job.start_recv(tag.parse()?, None)?)),
        ["listen", name, tag] => drop(held.receivers.insert(name.into(), job.listen(tag.parse()?, None)?)),
        ["next", name] => return Ok(shown(held.receivers[name].wait(None)?)),
        ["cancel", name] => held.receivers[name].cancel(),
        ["ping", rank, timeout] => drop(job.ping(rank.parse()?, millis(timeout))?),
        ["flood", to, bytes] => {
            let (to, data) = (to.parse()?, vec![1; bytes.parse()?]);
            let sent = (0..).take_while(|_| job.send_parts(to, 9, &[&data], Duration::ZERO).is_ok());
            return Ok(sent.count().to_string());
        }
        ["bulk", to, bytes] => job.send(to.parse()?, 9, &vec![1; bytes.parse()?])?,
        ["drain", count] => {
            let lengths = (0..count.parse()?).map(|_: u32| job.recv(9, None, None).map(|it| it.data.len()));
            return Ok(lengths.sum::<client::Result<usize>>()?.to_string());
        }
        ["handle", name] => {
            let title = format!("{me} {name} hears");
            held.handlers
                .insert(name.into(), job.on_loss(move |loss| println!("{title} {} {loss}", loss.is_host))?);
        }
        ["unhandle", name] => assert!(job.remove_handler(held.handlers[name])),
        ["hooks", name, manner] => {
            held.hooks.insert(name.into(), add_hooks(job, format!("{me} {name}"), manner.into())?);
        }
        ["unhook", name] => assert!(job.remove_hooks(held.hooks[name])),
        ["thread"] => job.run_hooks_on_thread()?,
        ["saves", data] => {
            let data = data.to_owned();
            job.on_save(move |directory| match &*data {
                "nothing" => Err("the disk is full".into()),
                _ => Ok(std::fs::write(directory.join("data"), &data)?),
            })?
        }
        // Saves so many files in a directory that it leaves read-only, and then fails if there are none.
        ["litters", count] => {
            let count: u32 = count.parse()?;
            job.on_save(move |directory| {
                let heap = directory.join("heap");
                std::fs::create_dir(&heap)?;
                (0..count).try_for_each(|name| std::fs::write(heap.join(name.to_string()), ""))?;
                std::fs::set_permissions(&heap, PermissionsExt::from_mode(0o500))?;
                println!("{me} littered {}", heap.display());
                if count == 0 { Err("there is nothing to save".into()) } else { Ok(()) }
            })?
        }
        // Saves so many files of its own in the directory that all ranks share.
        ["shares", count] => {
            let (count, me): (u32, _) = (count.parse()?, job.rank());
            job.on_save_shared(move |directory| {
                println!("{me} shares in {}", directory.display());
                std::fs::create_dir_all(directory.join("heap"))?;
                let write =
                    |name| std::fs::write(directory.join(format!("heap/{me}-{name}")), format!("by {me}"));
                Ok((0..count).try_for_each(write)?)
            })?
        }
        ["read", name] => {
            return Ok(std::fs::read_to_string(
                job.restored_from().ok_or("it was not restored")?.join(name),
            )?);
        }
        ["restored"] => return Ok(job.restored_from().ok_or("it was not restored")?.display().to_string()),
        ["litter"] => {
            let heap = job.restored_from().ok_or("it was not restored")?.join("heap");
            return Ok(std::fs::read_dir(heap)?.count().to_string());
        }
        ["saved"] => {
            return Ok(job
                .restored_from()
                .map_or(Ok("-".into()), |it| std::fs::read_to_string(it.join("data")))?);
        }
        ["stall"] => held.stalls.push(job.stall()?),
        ["unstall"] => drop(held.stalls.pop()),
        ["allow", answer] => job.allow_snapshots(answer == "yes")?,
        ["wish"] => job.request_snapshot()?,
        ["pass", count] => (0..count.parse()?).try_for_each(|_: u32| job.safe_point().map(drop))?,
        // Asks for a snapshot, and has a new say on the way to each safe point, until one has it.
        ["fidget"] => {
            job.request_snapshot()?;
            while job.allow_snapshots(true).and_then(|()| job.safe_point())?.is_none() {}
        }
        // Passes safe points until one has a snapshot, and says how many that took.
        ["spin"] => {
            let mut passed = 1;
            while job.safe_point()?.is_none() {
                passed += 1;
                std::thread::sleep(Duration::from_millis(1));
            }
            return Ok(passed.to_string());
        }
        _ => panic!("{words:?}"),
    }
    Ok("ok".into())
}

fn add_hooks(job: &Job, title: String, manner: String) -> client::Result<HooksId> {
    let name = title.clone();
    let before = move || {
        println!("{name} before");
        while manner == "hangs" && !std::fs::exists("go")? {
            std::thread::sleep(Duration::from_millis(10));
        }
        if manner == "fails" { Err("the device is busy".into()) } else { Ok(()) }
    };
    job.add_hooks(before, move |sequel| {
        match sequel {
            Sequel::Restarted(restart) => {
                let host = restart.environment.iter().find(|(name, _)| name == "RANKRUN_HOST");
                println!("{title} after Restarted on {} {:?}", restart.host, host.map(|(_, value)| value));
            }
            Sequel::Stopping => std::fs::write(format!("{title} stopped"), "")?,
            Sequel::Continued => println!("{title} after Continued"),
        }
        Ok(())
    })
}
