//! A call has to reach its outcome even if its client hangs up, which makes hyper drop it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

/// Runs a future in place, and moves it to a task of its own if it is dropped unfinished. That
/// spares the usual call the cost of a task.
pub(super) struct Detachable<F: Future<Output: Send> + Send + 'static> {
    future: Option<Pin<Box<F>>>,
    tasks: TaskTracker,
}

impl<F: Future<Output: Send> + Send> Detachable<F> {
    pub fn new(future: Pin<Box<F>>, tasks: TaskTracker) -> Self {
        Self { future: Some(future), tasks }
    }
}

impl<F: Future<Output: Send> + Send> Future for Detachable<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let Some(future) = &mut self.future else { return Poll::Pending };
        let output = ready!(future.as_mut().poll(cx));
        self.future = None;
        Poll::Ready(output)
    }
}

impl<F: Future<Output: Send> + Send> Drop for Detachable<F> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take()
            && !std::thread::panicking()
            && let Ok(runtime) = Handle::try_current()
        {
            self.tasks.spawn_on(future, &runtime);
        }
    }
}
