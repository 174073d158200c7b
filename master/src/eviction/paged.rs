//! A sparse array in copy-on-write pages, so that a snapshot only clones pointers.

use std::ops::{Index, IndexMut};

// The standard `Arc` takes a locked instruction for every write, to look for weak references.
use triomphe::Arc;

/// The entries in one page.
pub const PAGE_ENTRIES: usize = 1024;

/// Entries that were never written read as the default.
#[derive(Clone, Default)]
pub struct Paged<T> {
    pages: Vec<Option<Arc<[T; PAGE_ENTRIES]>>>,
    blank: T,
}

impl<T> Paged<T> {
    /// An index above all that were written.
    pub fn end(&self) -> u32 {
        (self.pages.len() * PAGE_ENTRIES) as u32
    }
}

impl<T> Index<u32> for Paged<T> {
    type Output = T;

    fn index(&self, index: u32) -> &T {
        match self.pages.get(index as usize / PAGE_ENTRIES) {
            Some(Some(page)) => &page[index as usize % PAGE_ENTRIES],
            _ => &self.blank,
        }
    }
}

impl<T: Copy> IndexMut<u32> for Paged<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        let number = index as usize / PAGE_ENTRIES;
        if !matches!(self.pages.get(number), Some(Some(page)) if page.is_unique()) {
            self.own_page(number);
        }
        let page = self.pages[number].as_mut().and_then(Arc::get_mut);
        &mut page.expect("it is ours alone")[index as usize % PAGE_ENTRIES]
    }
}

impl<T: Copy> Paged<T> {
    /// Not inlined, so that the common path does not reserve stack for a whole page.
    #[cold]
    #[inline(never)]
    fn own_page(&mut self, number: usize) {
        if number >= self.pages.len() {
            self.pages.resize(number + 1, None);
        }
        let page = self.pages[number].get_or_insert_with(|| Arc::new([self.blank; PAGE_ENTRIES]));
        Arc::make_mut(page);
    }
}
