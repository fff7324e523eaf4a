//! Follows the tutorial, from an empty folder.

use std::path::Path;

use tokio::process::Command;

use crate::support::{Process, code_blocks, eventually};

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// `…` stands for any text, and all white space is alike.
fn matches(shown: &str, printed: &str) -> bool {
    let [shown, printed] =
        [shown, printed].map(|text| format!("<{}>", Vec::from_iter(text.split_whitespace()).join(" ")));
    let mut rest = &*printed;
    shown.split('…').all(|part| rest.split_once(part).map(|(_, after)| rest = after).is_some())
}

fn shell(folder: &Path, line: &str) -> Command {
    let mut command = Command::new("bash");
    let path = format!("{}/bin:{}", folder.display(), std::env::var("PATH").unwrap());
    command.args(["-ec", line]).current_dir(folder).env("PATH", path).kill_on_drop(true);
    command.env_remove("DATABASE_URL").env("CARGO_INSTALL_ROOT", folder).env("no_proxy", "127.0.0.1");
    // Kept for the next run. Sharing the workspace's would rebuild libraries under the other tests.
    command.env("CARGO_BUILD_BUILD_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("tutorial"));
    command.envs([
        ("CARGO_TARGET_DIR", "target"),
        ("CARGO_PROFILE_DEV_DEBUG", "false"),
        ("CARGO_NET_OFFLINE", "true"),
    ]);
    command
}

/// Unless it `installs`, the command under test stands in for the one that `cargo install` would take minutes to build.
pub(crate) async fn follow(installs: bool) {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let free = [(); 2]
        .map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|port| port.local_addr().unwrap());
    let page = (include_str!("../../../../docs/tutorial.md").replace("../txoutbox", REPOSITORY))
        .replace("127.0.0.1:3000", &free[0].to_string())
        .replace("127.0.0.1:3001", &free[1].to_string());
    std::fs::copy(format!("{REPOSITORY}/Cargo.lock"), folder.join("Cargo.lock")).unwrap();
    std::fs::create_dir(folder.join("bin")).unwrap();

    let mut services = Vec::new();
    let mut checked = 0;
    for (language, code) in code_blocks(&page) {
        match language {
            "toml" | "rust" => {
                let file = folder.join(code.lines().next().unwrap().trim_start_matches(['#', '/', ' ']));
                std::fs::create_dir_all(file.parent().unwrap()).unwrap();
                std::fs::write(file, code).unwrap();
            }
            "sh" if code.starts_with("cargo install") && !installs => {
                std::os::unix::fs::symlink(
                    env!("CARGO_BIN_EXE_outbox-under-test"),
                    folder.join("bin/outbox"),
                )
                .unwrap();
            }
            "sh" if code.starts_with("cargo run") => {
                services.push(Process::spawn(&mut shell(folder, &format!("exec {code}"))))
            }
            "sh" => {
                let output = shell(folder, code).output().await.unwrap();
                let errors = String::from_utf8_lossy(&output.stderr);
                assert!(output.status.success() && !errors.contains("warning: `"), "{code}: {errors}");
            }
            "console" => {
                for (line, shown) in code.split("$ ").skip(1).map(|step| step.split_once('\n').unwrap()) {
                    eventually(&format!("{line} prints {shown}"), async || {
                        let output = shell(folder, line).output().await.unwrap();
                        let printed = String::from_utf8_lossy(&output.stdout);
                        eprintln!("$ {line}\n{printed}");
                        output.status.success() && matches(shown, &printed)
                    })
                    .await;
                    checked += 1;
                }
            }
            _ => assert_eq!(language, "text", "nothing runs this block: {code}"),
        }
    }
    assert!(checked > 5 && services.len() == 2 && !services.iter_mut().any(Process::has_ended));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "compiles two services; run dev/test"]
async fn the_tutorial_works_as_written() {
    follow(false).await
}

#[test]
fn only_an_ellipsis_stands_for_other_text() {
    assert!(matches("a … c", "a  b\nc\n") && matches("", "\n"));
    assert!(!matches("a c", "a b c") && !matches("a", "a b") && !matches("b", "a b") && !matches("", "a"));
}
