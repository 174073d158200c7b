//! Stops a child process inside a copy, at a known byte.

use std::sync::atomic::{AtomicPtr, Ordering};

use libc::{PROT_NONE, PROT_READ, PROT_WRITE, c_int, c_void};

static PAGE: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

#[allow(unsafe_code)]
extern "C" fn stop_and_unprotect(_: c_int) {
    // SAFETY: these calls are safe in a signal handler, and the page is part of a live buffer.
    unsafe {
        libc::raise(libc::SIGSTOP);
        libc::mprotect(PAGE.load(Ordering::SeqCst), 1, PROT_READ | PROT_WRITE);
    }
}

/// Makes this process stop when it first touches the first whole page of `bytes`. The access goes
/// on when the process is resumed. Call it once.
#[allow(unsafe_code)]
pub fn stop_on_touching(bytes: &[u8]) {
    let page_size = rustix::param::page_size();
    let page = bytes[bytes.as_ptr().align_offset(page_size)..][..page_size].as_ptr();
    PAGE.store(page.cast_mut().cast(), Ordering::SeqCst);
    // SAFETY: the page lies inside `bytes`, and the handler lets every access to it be repeated.
    unsafe {
        libc::signal(libc::SIGSEGV, stop_and_unprotect as *const () as usize);
        assert_eq!(libc::mprotect(PAGE.load(Ordering::SeqCst), 1, PROT_NONE), 0);
    }
}
