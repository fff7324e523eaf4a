use serde_json::{Value, json};

use crate::support::{Process, eventually, http_client};

pub(super) const ENTER: char = '\u{e007}';
const ELEMENT: &str = "element-6066-11e4-a52e-4f735466cecf";

/// Headless Chromium, driven by the WebDriver protocol.
pub(super) struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    pub(super) async fn start() -> Self {
        let driver = Process::spawn(
            tokio::process::Command::new("sh")
                .args(["-c", "exec chromedriver --port=0 >&2"])
                .kill_on_drop(true),
        );
        driver.logs("successfully on port ").await;
        let port =
            driver.log().split("successfully on port ").nth(1).unwrap().split('.').next().unwrap().to_owned();
        // Over a pipe, Chromium ends with its driver.
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
                     --disable-sync --remote-debugging-pipe --window-size=1240,1080";
        let mut flags: Vec<_> = flags
            .split_whitespace()
            .chain(["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"])
            .collect();
        if std::os::unix::fs::MetadataExt::uid(&std::fs::metadata("/proc/self").unwrap()) == 0 {
            flags.push("--no-sandbox");
        }
        let mut browser = Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let capabilities = json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}});
        browser.session +=
            &format!("/{}", browser.call("", Some(capabilities)).await["sessionId"].as_str().unwrap());
        browser
    }

    /// The value, which has an `error` if it failed.
    async fn try_call(&self, path: &str, body: Option<Value>) -> Value {
        let url = format!("{}{path}", self.session);
        let request = body
            .map_or_else(|| http_client().get(&url), |body| http_client().post(&url).body(body.to_string()));
        serde_json::from_str::<Value>(&request.send().await.unwrap().text().await.unwrap()).unwrap()["value"]
            .take()
    }

    pub(super) async fn call(&self, path: &str, body: Option<Value>) -> Value {
        let value = self.try_call(path, body).await;
        assert!(value["error"].is_null(), "{path}: {value}");
        value
    }

    pub(super) async fn open(&self, url: &str) {
        self.call("/url", Some(json!({"url": url}))).await;
    }

    pub(super) async fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", Some(json!({"script": format!("return {expression}"), "args": []}))).await
    }

    /// Waits until the page takes actions and has the element, then does something with its id. A refresh may
    /// replace the element meanwhile.
    async fn on(&self, selector: &str, call: impl Fn(&Value, &str) -> (String, Value)) {
        self.shows(&format!("html.scripted:not(.busy) :is({selector})"), "").await;
        eventually(&format!("{selector} can be used"), async || {
            let found =
                self.try_call("/element", Some(json!({"using": "css selector", "value": selector}))).await;
            let Some(id) = found[ELEMENT].as_str() else { return false };
            let (path, body) = call(&found, id);
            self.try_call(&path, Some(body)).await["error"].is_null()
        })
        .await;
    }

    pub(super) async fn click(&self, selector: &str) {
        self.on(selector, |_, id| (format!("/element/{id}/click"), json!({}))).await;
    }

    pub(super) async fn double_click(&self, selector: &str) {
        let [down, up] = ["pointerDown", "pointerUp"].map(|kind| json!({"type": kind, "button": 0}));
        self.on(selector, |element, _| {
            let go = json!({"type": "pointerMove", "origin": element, "x": 0, "y": 0});
            let pause = json!({"type": "pause", "duration": 200});
            ("/actions".to_owned(), json!({"actions": [{"type": "pointer", "id": "mouse", "actions": [go, down, up, pause, down, up]}]}))
        })
        .await;
    }

    pub(super) async fn type_into(&self, selector: &str, text: &str) {
        self.on(selector, |_, id| (format!("/element/{id}/value"), json!({"text": text}))).await;
    }

    /// Waits until the element has this in its text, and returns all of that.
    pub(super) async fn shows(&self, selector: &str, wanted: &str) -> String {
        let script = "return [document.querySelector(arguments[0])?.innerText, document.body?.innerText]";
        let mut seen = Seen(Value::Null);
        eventually(&format!("{selector} shows {wanted:?}"), async || {
            seen.0 =
                self.try_call("/execute/sync", Some(json!({"script": script, "args": [selector]}))).await;
            seen.0[0].as_str().is_some_and(|text| text.contains(wanted))
        })
        .await;
        seen.0[0].as_str().unwrap().to_owned()
    }

    pub(super) async fn unlock(&self, token: &str) {
        self.type_into("[name=token]", &format!("{token}{ENTER}")).await;
        self.shows("#user", "").await;
    }
}

struct Seen(Value);

impl Drop for Seen {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the page shows {}", self.0[1]);
        }
    }
}
