//! A sparse array in copy-on-write pages, so that a snapshot only clones pointers.

use std::ops::{Index, IndexMut};

use triomphe::{Arc, UniqueArc};

/// The entries in one page.
pub const PAGE_ENTRIES: usize = 1024;

/// Ownership is noted beside the pointer. Reading the page's reference count instead would cost a
/// scattered write a second cache miss.
#[derive(Default)]
enum Page<T> {
    #[default]
    Blank,
    Owned(UniqueArc<[T; PAGE_ENTRIES]>),
    /// A snapshot may have it too.
    Shared(Arc<[T; PAGE_ENTRIES]>),
}

/// Entries that were never written read as the default.
#[derive(Default)]
pub struct Paged<T> {
    pages: Vec<Page<T>>,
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

    #[inline]
    fn index(&self, index: u32) -> &T {
        match self.pages.get(index as usize / PAGE_ENTRIES) {
            Some(Page::Owned(page)) => &page[index as usize % PAGE_ENTRIES],
            Some(Page::Shared(page)) => &page[index as usize % PAGE_ENTRIES],
            _ => &self.blank,
        }
    }
}

impl<T: Copy> IndexMut<u32> for Paged<T> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut T {
        let number = index as usize / PAGE_ENTRIES;
        if !matches!(self.pages.get(number), Some(Page::Owned(_))) {
            self.own_page(number);
        }
        match &mut self.pages[number] {
            Page::Owned(page) => &mut page[index as usize % PAGE_ENTRIES],
            _ => unreachable!("it is ours alone"),
        }
    }
}

impl<T: Copy> Paged<T> {
    /// A copy that shares each page until either side writes to it.
    pub fn snapshot(&mut self) -> Self {
        let share = |page: &mut Page<T>| {
            let shared = match std::mem::take(page) {
                Page::Blank => return Page::Blank,
                Page::Owned(owned) => owned.shareable(),
                Page::Shared(shared) => shared,
            };
            *page = Page::Shared(shared.clone());
            Page::Shared(shared)
        };
        Self { pages: self.pages.iter_mut().map(share).collect(), blank: self.blank }
    }

    /// Not inlined, so that the common path does not reserve stack for a whole page.
    #[cold]
    #[inline(never)]
    fn own_page(&mut self, number: usize) {
        if number >= self.pages.len() {
            self.pages.resize_with(number + 1, Page::default);
        }
        self.pages[number] = Page::Owned(match std::mem::take(&mut self.pages[number]) {
            Page::Blank => UniqueArc::new([self.blank; PAGE_ENTRIES]),
            Page::Owned(owned) => owned,
            Page::Shared(shared) => {
                Arc::try_unique(shared).unwrap_or_else(|it| UniqueArc::new(*it))
            }
        });
    }
}
