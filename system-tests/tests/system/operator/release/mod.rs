//! What `dev/package` checks before a release, with programs that it builds or installs first.

mod migration_tools;
mod upgrade;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "installs the command; run dev/package"]
async fn the_tutorial_works_with_the_command_that_it_installs() {
    crate::operator::tutorial::follow(true).await
}
