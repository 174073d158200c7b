//! A NIC that takes as long to register memory as a test likes.
//!
//! kvmesh finds each verb with `dlsym`, so this program's own `dlsym` stands in between.

use std::ffi::{CStr, c_char, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use kvmesh_transfer::Transport;

use crate::rig::{Pair, Unplugged};
use crate::support::{MIB, wait_until};

/// More than a bounce buffer, which is never held up.
const BYTES: usize = 3 * MIB;

type Lookup = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
type Register = unsafe extern "C" fn(*mut c_void, *mut c_void, usize, u64, c_uint) -> *mut c_void;

static REGISTER: OnceLock<Register> = OnceLock::new();
static IS_SLOW: AtomicBool = AtomicBool::new(false);
static WAITING: AtomicUsize = AtomicUsize::new(0);

#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: the names are C strings, and the symbols have these types.
    unsafe {
        // The first version of the symbol on x86-64, and on aarch64.
        let versions = [c"GLIBC_2.2.5", c"GLIBC_2.17"].into_iter();
        let mut real =
            versions.map(|it| libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), it.as_ptr()));
        let real = real.find(|it| !it.is_null()).expect("glibc has dlsym");
        let found = std::mem::transmute::<*mut c_void, Lookup>(real)(library, name);
        if found.is_null() || CStr::from_ptr(name) != c"ibv_reg_mr_iova2" {
            return found;
        }
        REGISTER.get_or_init(|| std::mem::transmute::<*mut c_void, Register>(found));
        register as *mut c_void
    }
}

unsafe extern "C" fn register(
    domain: *mut c_void,
    start: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut c_void {
    WAITING.fetch_add(1, SeqCst);
    while length >= BYTES && IS_SLOW.load(SeqCst) {
        std::thread::sleep(Duration::from_millis(20));
    }
    WAITING.fetch_sub(1, SeqCst);
    // SAFETY: the arguments are the caller's own.
    unsafe { REGISTER.wait()(domain, start, length, iova, access) }
}

/// Registration does not end for as long as this lives.
struct Slow;

impl Slow {
    fn new() -> Self {
        IS_SLOW.store(true, SeqCst);
        Self
    }
}

impl Drop for Slow {
    fn drop(&mut self) {
        IS_SLOW.store(false, SeqCst);
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_nic_that_is_slow_to_register_fails_no_call() {
    let mut pair = Pair::new("rdma,tcp", BYTES);
    // A port that is down when a region is made registers it only when a peer asks.
    let down = Unplugged::new(1);
    pair.remote = pair.far.allocate(BYTES as u64).unwrap();
    drop(down);
    pair.stall = Some(Duration::from_secs(5));

    let slow = Slow::new();
    assert_eq!(pair.transfer(true, 0).unwrap(), Transport::Rdma);
    let _down = Unplugged::new(0);
    assert_eq!(pair.transfer(true, 1).unwrap(), Transport::Tcp);
    assert_eq!(pair.transfer(false, 2).unwrap(), Transport::Tcp);
    assert!(WAITING.load(SeqCst) > 0);
    drop(slow);
    wait_until("the other rail to take over", || {
        pair.transfer(true, 3).unwrap() == Transport::Rdma
    });
}
