//! What `restart --dry-run` shows.

use launcher::{Action, Preview};
use proto::Error;
use serde_json::json;

use super::{print, print_json, table};

pub fn preview(preview: &Preview, is_json: bool) -> Result<(), Error> {
    let Preview { snapshot, hosts, files, unlisted, conflicts, .. } = preview;
    let files = files.iter().map(|file| (word(file.action), file.path.to_string_lossy()));
    if is_json {
        let conflicts = conflicts.iter().map(|it| json!({"path": it.path.to_string_lossy(), "why": it.why}));
        return print_json(&json!({
            "snapshot": snapshot,
            "hosts": hosts,
            "files": Vec::from_iter(files.map(|(action, path)| json!({"path": path, "action": action}))),
            "unlisted": unlisted,
            "conflicts": Vec::from_iter(conflicts),
        }));
    }
    let mut text = match conflicts.is_empty() {
        true => format!("The job can go on from snapshot {snapshot}, on {hosts}.\n"),
        false => format!("The job cannot go on from snapshot {snapshot} as it is.\n"),
    };
    if files.len() > 0 {
        let rows = files.map(|(action, path)| [action.to_owned(), path.escape_debug().to_string()]);
        text += &format!("\n{}", table(["ACTION", "PATH"], rows));
    } else if conflicts.is_empty() {
        text += "No file has to be taken back.\n";
    }
    text.extend((*unlisted > 0).then(|| format!("and {unlisted} more\n")));
    print(text)
}

fn word(action: Action) -> &'static str {
    match action {
        Action::Remove => "remove",
        Action::Restore => "restore",
        Action::Revert => "revert",
    }
}
