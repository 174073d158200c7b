//! Memory is registered with a NIC only while its owner has promised to keep it.

use kvmesh_transfer::{Batch, ErrorKind, Piece, Transport};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::rig::{Pair, contents, deadline, kernel_objects, whole};
use crate::support::{KIB, MIB, value};

/// Memory whose pages can be swapped for new ones at the same address.
struct Pages(*mut u8, usize);

impl Pages {
    fn new(length: usize) -> Self {
        Self(Self::map(std::ptr::null_mut(), length, MapFlags::empty()), length)
    }

    fn replace(&mut self) {
        Self::map(self.0, self.1, MapFlags::FIXED);
    }

    fn map(at: *mut u8, length: usize, flags: MapFlags) -> *mut u8 {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the range is new, or is ours and not borrowed.
        unsafe { mmap_anonymous(at.cast(), length, access, MapFlags::PRIVATE | flags) }
            .unwrap()
            .cast()
    }

    fn address(&self) -> u64 {
        self.0 as u64
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the tests look only between transfers.
        unsafe { std::slice::from_raw_parts_mut(self.0, self.1) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is ours.
        unsafe { munmap(self.0.cast(), self.1) }.unwrap();
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn keys_to_freed_memory_do_not_open_what_is_registered_in_its_place() {
    let (pair, mut pages) = (Pair::new("rdma", MIB), Pages::new(MIB));
    let send = |batch: Batch| pair.peer.transfer_region(&pair.local, &batch);
    let by_address = [Piece { remote: pages.address(), ..whole(MIB)[0] }];
    let mut old = None;
    for version in 0..3 {
        let bytes = value("target", version, MIB);
        pair.local.write(0, &bytes).unwrap();
        pages.replace();
        // SAFETY: the region is dropped before the pages are replaced.
        let region = unsafe { pair.far.register(pages.address(), MIB as u64) }.unwrap();
        if let Some(old) = old.replace(region.id()).filter(|_| version == 1) {
            let error = send(Batch::write(old, &whole(MIB), deadline())).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Stale, "{error}");
            assert!(pages.bytes() == vec![0; MIB]);
        }
        assert_eq!(send(Batch::write_at(&by_address, deadline())).unwrap(), Transport::Rdma);
        assert!(pages.bytes() == bytes, "version {version}");
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn local_memory_is_registered_only_while_it_is_prepared() {
    // One rail, since each registers the memory for itself.
    let pair = Pair::between("rxe0", "rxe2", "rdma", 256 * KIB);
    let mut pages = Pages::new(256 * KIB);
    let pieces = [Piece { local: pages.address(), ..whole(256 * KIB)[0] }];
    let mut unprepared_regions = None;
    for (version, prepare) in (0..).zip([false, true, false, true, false]) {
        pages.replace();
        // SAFETY: it is dropped before the pages are replaced.
        let _prepared =
            prepare.then(|| unsafe { pair.near.prepare(pages.address(), 256 << 10) }.unwrap());
        let bytes = value("source", version, 256 * KIB);
        pages.bytes().copy_from_slice(&bytes);
        // SAFETY: the piece is the pages.
        unsafe { pair.peer.transfer(&Batch::write(pair.remote.id(), &pieces, deadline())) }
            .unwrap();
        assert!(contents(&pair.remote) == bytes, "version {version}");
        let [regions] = kernel_objects(["mr"]);
        assert_eq!(regions, *unprepared_regions.get_or_insert(regions) + u64::from(prepare));
    }
}

#[test]
#[ignore = "needs the Soft-RoCE guest: run scripts/test-rdma"]
fn a_piece_may_cross_from_one_registered_chunk_to_the_next() {
    const CHUNK: usize = 1 << 30;
    let (pair, mut pages) = (Pair::new("rdma", MIB), Pages::new(CHUNK + MIB));
    // SAFETY: the region is dropped before the pages.
    let region =
        unsafe { pair.far.register(pages.address() + 3, (CHUNK + MIB - 3) as u64) }.unwrap();
    let (bytes, offset) = (value("crossing", 0, MIB), CHUNK - 1001);
    let pieces = [Piece { remote: offset as u64, ..whole(MIB)[0] }];
    pair.local.write(0, &bytes).unwrap();
    pair.peer
        .transfer_region(&pair.local, &Batch::write(region.id(), &pieces, deadline()))
        .unwrap();
    assert!(pages.bytes()[3 + offset..][..MIB] == bytes);
    pair.local.write(0, &vec![0; MIB]).unwrap();
    pair.peer.transfer_region(&pair.local, &Batch::read(region.id(), &pieces, deadline())).unwrap();
    assert!(contents(&pair.local) == bytes);
}
