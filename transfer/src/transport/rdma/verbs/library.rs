//! Finds libibverbs at run time.
//!
//! `ibverbs-sys` asks the linker for the library, but rustc links with `--as-needed`, which drops
//! a library that no symbol refers to. So its types are used freely and its functions never: one
//! direct call would stop the program from starting on hosts without the library.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use ibverbs_sys::*;
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use crate::{Error, Result};

macro_rules! verbs {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub(super) struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        // Checks each signature against the header's. Unused constants leave no symbols.
        $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = $name;)*

        fn resolve(library: &Library) -> Result<Verbs, libloading::Error> {
            // SAFETY: the types are the header's, and the library is never unloaded.
            unsafe { Ok(Verbs { $($name: *library.get(stringify!($name))?,)* }) }
        }
    };
}

verbs! {
    fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(*mut *mut ibv_device);
    fn ibv_get_device_name(*mut ibv_device) -> *const c_char;
    fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    fn ibv_close_device(*mut ibv_context) -> c_int;
    fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    fn ibv_query_port(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
    fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
    fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
    fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
    fn ibv_wc_status_str(ibv_wc_status::Type) -> *const c_char;
}

/// The library's functions, loaded on first use.
pub(super) fn verbs() -> Result<&'static Verbs> {
    static LOADED: OnceLock<Result<Verbs>> = OnceLock::new();
    let load = || {
        // SAFETY: the library's initialisers ask nothing of the program that loads it.
        let library = unsafe { Library::open(Some("libibverbs.so.1"), RTLD_NOW | RTLD_LOCAL) }?;
        resolve(&std::mem::ManuallyDrop::new(library))
    };
    let explain = |error: libloading::Error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        Error::declined(format_args!(
            "cannot load the verbs library ({cause}); install rdma-core 34 or later (on Debian \
             and Ubuntu: libibverbs1 and ibverbs-providers)"
        ))
    };
    LOADED.get_or_init(|| load().map_err(explain)).as_ref().map_err(Error::clone)
}
