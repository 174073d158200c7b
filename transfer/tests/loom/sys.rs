//! The crate's `sys` module, with the real pool on loom's primitives.

#[path = "../../src/sys/pool.rs"]
pub mod pool;

pub mod threads {
    use std::sync::{Arc, Mutex};

    use loom::thread::{self, JoinHandle};

    #[derive(Clone, Default)]
    pub struct Threads(Arc<Mutex<Vec<JoinHandle<()>>>>);

    impl Threads {
        pub fn spawn(&self, _name: &str, work: impl FnOnce() + 'static) -> crate::Result<()> {
            let handle = thread::spawn(work);
            self.0.lock().unwrap().push(handle);
            Ok(())
        }

        pub fn join(&self) {
            let handles = std::mem::take(&mut *self.0.lock().unwrap());
            handles.into_iter().for_each(|handle| handle.join().unwrap());
        }
    }
}

pub mod sync {
    use std::collections::VecDeque;
    use std::sync::Arc;
    use std::time::Duration;

    pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
    use loom::sync::{Condvar, MutexGuard};

    /// Loom needs runs that do not depend on time.
    pub const SPIN_BEFORE_PARK: Duration = Duration::ZERO;

    /// Loom's own `unpark` also wakes a thread that is blocked on a lock or a join, which `std`'s
    /// does not. So parking is modelled with a notification for each thread.
    pub mod thread {
        use std::sync::Arc;

        use loom::sync::Notify;

        loom::thread_local!(static PARKER: Arc<Notify> = Arc::new(Notify::new()));

        pub struct Thread(Arc<Notify>);

        impl Thread {
            pub fn unpark(&self) {
                self.0.notify();
            }
        }

        pub fn current() -> Thread {
            Thread(PARKER.with(Arc::clone))
        }

        pub fn park_timeout(_: std::time::Duration) {
            current().0.wait();
        }
    }

    /// With `parking_lot`'s signatures.
    pub struct Mutex<T>(loom::sync::Mutex<T>);
    pub type RwLock<T> = Mutex<T>;

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }

        pub fn read(&self) -> MutexGuard<'_, T> {
            self.lock()
        }

        pub fn write(&self) -> MutexGuard<'_, T> {
            self.lock()
        }
    }

    /// A channel with several receivers, like crossbeam's. It never fills in these tests.
    struct Channel<T> {
        /// The messages, and whether the sender is gone.
        state: Mutex<(VecDeque<T>, bool)>,
        changed: Condvar,
    }

    pub struct Sender<T>(Arc<Channel<T>>);
    #[derive(Clone)]
    pub struct Receiver<T>(Arc<Channel<T>>);

    pub fn bounded<T>(_capacity: usize) -> (Sender<T>, Receiver<T>) {
        let state = Mutex::new((VecDeque::new(), false));
        let channel = Arc::new(Channel { state, changed: Condvar::new() });
        (Sender(channel.clone()), Receiver(channel))
    }

    impl<T> Sender<T> {
        pub fn try_send(&self, message: T) -> Result<(), ()> {
            self.0.state.lock().0.push_back(message);
            self.0.changed.notify_one();
            Ok(())
        }
    }

    impl<T> Drop for Sender<T> {
        fn drop(&mut self) {
            // After a failure, loom has no thread to run this on.
            if !std::thread::panicking() {
                self.0.state.lock().1 = true;
                self.0.changed.notify_all();
            }
        }
    }

    impl<T> Receiver<T> {
        pub fn recv(&self) -> Result<T, ()> {
            let mut state = self.0.state.lock();
            while state.0.is_empty() && !state.1 {
                state = self.0.changed.wait(state).unwrap();
            }
            state.0.pop_front().ok_or(())
        }
    }
}
