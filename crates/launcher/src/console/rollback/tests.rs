//! Logs that go back: among others' lines, emptied, edited, and after a launcher was killed at the worst moment.

use std::io::Write;
use std::os::fd::AsFd;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

struct Scene {
    directory: tempfile::TempDir,
    log: Log,
    copier: Copier,
    end: Mark,
}

impl Scene {
    fn new(appends: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let mut options = File::options();
        let file = options.create(true).write(true).append(appends).open(directory.path().join("log"));
        let log = Log::of(file.unwrap().as_fd(), &Workspace::at(directory.path())).unwrap();
        Self { copier: Copier::open(&log).unwrap(), log, directory, end: Mark::default() }
    }

    fn copy(&mut self, text: &str) {
        self.copier.add(self.end.length, text.as_bytes(), self.log.given.as_fd()).unwrap();
        self.end.advance(text.as_bytes());
    }

    fn write(&self, text: &str) {
        (&*self.log.given).write_all(text.as_bytes()).unwrap();
    }

    fn rank(&mut self, text: &str) -> Mark {
        self.copy(text);
        self.write(text);
        self.copier.confirm(text.as_bytes(), self.log.given.as_fd()).unwrap();
        self.end.clone()
    }

    fn rollback(&self, mark: &Mark, is_left: bool) -> Rollback {
        let (log, mark) = (self.log.clone(), Some(mark.clone()));
        let log = LogRollback { screen: 0, log, has_stderr: false, mark, is_left, missing: None };
        Rollback::new(vec![log], Vec::new(), &Workspace::at(self.directory.path()))
    }

    /// Returns the warnings.
    fn go_back(&mut self, mark: &Mark) -> Vec<String> {
        let mut rollback = self.rollback(mark, false);
        rollback.cut();
        rollback.refill();
        self.end = rollback.logs[0].mark.clone().unwrap();
        rollback.take_messages()
    }

    fn text(&self) -> String {
        std::fs::read_to_string(&self.log.path).unwrap()
    }
}

#[test]
fn an_unfinished_line_moves_behind_the_lines_that_stay() {
    let mut scene = Scene::new(false);
    let mark = scene.rank("one\ntw");
    scene.rank("o\nthree\n");
    scene.write("other\n");
    assert!(scene.go_back(&mark).is_empty());
    scene.rank("o\n");
    assert_eq!(scene.text(), "one\nother\ntwo\n");
    let tail = scene.directory.path().join("cut-off/log.from-6.1");
    assert_eq!(std::fs::read_to_string(tail).unwrap(), "o\nthree\n");
}

#[test]
fn a_write_that_another_overtakes_is_found() {
    let mut scene = Scene::new(true);
    scene.copy("rank\n");
    scene.write("before\nrank\nafter\n");
    scene.copier.confirm(b"rank\n", scene.log.given.as_fd()).unwrap();
    scene.go_back(&Mark::default());
    assert_eq!(scene.text(), "before\nafter\n");
}

#[test]
fn an_overtaken_write_is_found_even_if_the_launcher_was_killed_right_after_it() {
    for earlier in ["two\n", "two, "] {
        let mut scene = Scene::new(true);
        let mark = scene.rank("one\n");
        scene.rank(earlier);
        scene.copy("the last line of the ranks\n");
        scene.write("another's\nthe last line of the ranks\nand one more\n");
        scene.go_back(&mark);
        assert_eq!(scene.text(), "one\nanother's\nand one more\n");
    }
}

#[test]
fn bytes_that_never_reached_the_log_take_nothing_of_anothers_line() {
    let mut scene = Scene::new(true);
    let mark = scene.rank("one\n");
    scene.rank("two\n");
    scene.copy("result\n");
    scene.write("requeued\n");
    scene.go_back(&mark);
    assert_eq!(scene.text(), "one\nrequeued\n");
}

#[test]
fn an_removal_that_is_killed_at_any_point_finishes_next_time() {
    let staying = "first\nsecond\n";
    for appended in [None].into_iter().chain((0..=staying.len()).map(Some)) {
        let mut scene = Scene::new(true);
        let mark = scene.rank("one\n");
        for (rank, other) in [("two\n", "first\n"), ("three\n", "second\n")] {
            scene.rank(rank);
            scene.write(other);
        }
        let (copy, file) = (scene.log.open(COPY).unwrap().unwrap(), scene.log.reopen().unwrap());
        let surplus = Difference::of(&scene.log, &copy, &mark).unwrap().surplus;
        removal::put_aside(&scene.log, &file, &surplus, file.metadata().unwrap().len()).unwrap();
        if let Some(appended) = appended {
            file.set_len(mark.length).unwrap();
            scene.write(&staying[..appended]);
        }
        assert!(scene.go_back(&mark).is_empty());
        assert_eq!(scene.text(), "one\nfirst\nsecond\n", "{appended:?}");
    }
}

#[test]
fn a_log_that_has_lost_its_end_gets_only_that_again() {
    let mut scene = Scene::new(true);
    let mark = scene.rank("one\ntwo\nthree\n");
    scene.log.given.set_len(6).unwrap();
    scene.go_back(&mark);
    assert_eq!(scene.text(), "one\ntwo\nthree\n");
}

#[test]
fn an_edited_log_is_named_and_left() {
    let mut scene = Scene::new(true);
    let mark = scene.rank("one\n");
    scene.rank("two\n");
    std::fs::write(&scene.log.path, "note\none\ntwo\n").unwrap();
    assert!(scene.go_back(&mark)[0].contains("edited"));
    assert_eq!(scene.text(), "note\none\ntwo\n");
}

#[test]
fn a_mark_that_the_copy_no_longer_has_changes_nothing() {
    let mut scene = Scene::new(true);
    let (early, late) = (scene.rank("one\n"), scene.rank("two\n"));
    scene.go_back(&early);
    scene.rank("another\n");
    assert!(scene.go_back(&late)[0].contains("lacks its copy"));
    assert_eq!(scene.text(), "one\nanother\n");
}

#[test]
fn a_log_is_listed_only_if_it_would_change_and_is_not_to_be_left() {
    let mut scene = Scene::new(true);
    let (early, late) = (scene.rank("one\n"), scene.rank("two\n"));
    assert_eq!(scene.rollback(&early, false).changes(), [scene.log.path.clone()]);
    assert!(scene.rollback(&late, false).changes().is_empty());
    let mut left = scene.rollback(&early, true);
    assert!(left.changes().is_empty());
    left.cut();
    left.refill();
    assert_eq!(scene.text(), "one\ntwo\n");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

    /// Ranks write small letters, and others write capitals.
    #[test]
    fn a_log_has_the_ranks_bytes_once_and_all_of_the_others(
        appends: bool,
        events in prop::collection::vec((0..8, "[a-c\n]{1,40}[a-c]|[a-c]{1,40}\n"), 0..40),
    ) {
        let mut scene = Scene::new(appends);
        let (mut ranks, mut others, mut snapshot) = (String::new(), String::new(), Mark::default());
        for (event, text) in events {
            match event {
                0..3 => {
                    scene.rank(&text);
                    ranks += &text;
                }
                3 => {
                    let text = text.to_uppercase().replace('\n', ".");
                    scene.write(&text);
                    others += &text;
                }
                4 => snapshot = scene.end.clone(),
                _ => {
                    if event == 5 {
                        scene.log.given.set_len(0).unwrap();
                        others.clear();
                    }
                    prop_assert!(scene.go_back(&snapshot).is_empty());
                    ranks.truncate(snapshot.length as usize);
                }
            }
            let found = scene.text().chars().partition(|&it| it == '\n' || it.is_lowercase());
            prop_assert_eq!(found, (ranks.clone(), others.clone()));
        }
    }
}
