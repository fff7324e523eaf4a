use std::path::PathBuf;
use std::process::Stdio;

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

use super::{eventually, evidence, http_client, unique};

/// The `outbox` command, with nothing from our own environment. Arguments are split at spaces.
pub(crate) fn outbox(arguments: &str) -> Command {
    let binary = std::env::var_os("TEST_OUTBOX_BINARY")
        .map_or(env!("CARGO_BIN_EXE_outbox-under-test").into(), PathBuf::from);
    let mut command = Command::new(binary);
    command.args(arguments.split_whitespace()).env_clear().stdin(Stdio::null()).kill_on_drop(true);
    command.envs([
        ("AWS_ACCESS_KEY_ID", "test"),
        ("AWS_SECRET_ACCESS_KEY", "test"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ]);
    command
}

#[derive(Debug)]
pub(crate) struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub(crate) fn fails(self, code: i32, with: &str) -> Self {
        assert!(
            self.code == Some(code) && self.stderr.contains(with),
            "expected {code} and {with:?}: {self:?}"
        );
        self
    }
}

/// A running command. Dropping it kills it.
pub(crate) struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child =
            command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()).spawn().unwrap();
        Self { child, stdout, stderr }
    }

    pub(crate) fn log(&self) -> String {
        std::fs::read_to_string(&self.stderr).unwrap()
    }

    pub(crate) async fn logs(&self, text: &str) {
        eventually(&format!("it logs {text:?}"), async || self.log().contains(text)).await;
    }

    pub(crate) fn signal(&self, signal: &str) {
        let id = self.child.id().unwrap().to_string();
        assert!(std::process::Command::new("kill").args(["-s", signal, &id]).status().unwrap().success());
    }

    /// A line of `/proc/PID/status`, in MiB.
    pub(crate) fn memory(&self, field: &str) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id().unwrap())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).expect("the process has ended");
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024
    }

    /// Where `--listen 127.0.0.1:0` ended up.
    pub(crate) async fn url(&self) -> String {
        self.logs("listening address=").await;
        format!("http://{}", self.log().split("listening address=").nth(1).unwrap().lines().next().unwrap())
    }

    pub(crate) async fn get(&self, path: &str) -> (u16, String) {
        let response = http_client().get(self.url().await + path).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    /// The first sample whose line starts with `prefix`, or -1.
    pub(crate) async fn metric(&self, prefix: &str) -> f64 {
        let metrics = self.get("/metrics").await.1;
        metrics
            .lines()
            .find(|line| line.starts_with(prefix))
            .map_or(-1.0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
    }

    pub(crate) fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub(crate) async fn wait(mut self) -> Output {
        eventually("it exits", async || self.child.try_wait().unwrap().is_some()).await;
        let code = self.child.wait().await.unwrap().code();
        Output { code, stdout: std::fs::read_to_string(&self.stdout).unwrap(), stderr: self.log() }
    }

    pub(crate) async fn stop(self) -> Output {
        self.signal("TERM");
        self.wait().await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let Some(folder) = evidence() else { return };
        let _ = std::fs::copy(&self.stderr, folder.join(unique("process") + ".log"));
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        eprintln!(
            "its log is in {}, and ends:\n{}",
            folder.display(),
            lines[lines.len().saturating_sub(20)..].join("\n")
        );
    }
}
