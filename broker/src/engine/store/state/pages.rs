//! A slab in pages of one size. It grows without moving what it holds, so a deep queue causes no
//! pause under the lock, and it gives a page back as soon as that is empty.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use slab::Slab;

const PAGE: usize = 2048;

#[derive(Debug)]
pub struct Pages<T> {
    pages: Vec<Slab<T>>,
    /// The lowest is filled first, so that the high pages empty.
    with_room: BTreeSet<usize>,
    len: usize,
}

impl<T> Default for Pages<T> {
    fn default() -> Self {
        Self {
            pages: Vec::new(),
            with_room: BTreeSet::new(),
            len: 0,
        }
    }
}

impl<T> Pages<T> {
    pub fn insert(&mut self, value: T) -> usize {
        let number = self.with_room.first().copied().unwrap_or_else(|| {
            self.with_room.insert(self.pages.len());
            self.pages.push(Slab::new());
            self.pages.len() - 1
        });
        let page = &mut self.pages[number];
        page.reserve_exact(PAGE - page.len());
        let key = page.insert(value);
        if page.len() == PAGE {
            self.with_room.remove(&number);
        }
        self.len += 1;
        number * PAGE + key
    }

    pub fn remove(&mut self, key: usize) -> T {
        let (number, page) = (key / PAGE, &mut self.pages[key / PAGE]);
        if page.len() == PAGE {
            self.with_room.insert(number);
        }
        let value = page.remove(key % PAGE);
        if page.is_empty() && number > 0 {
            *page = Slab::new();
        }
        self.len -= 1;
        value
    }

    pub fn get_mut(&mut self, key: usize) -> Option<&mut T> {
        self.pages.get_mut(key / PAGE)?.get_mut(key % PAGE)
    }

    pub fn contains(&self, key: usize) -> bool {
        self.pages[key / PAGE].contains(key % PAGE)
    }

    /// Every key is below this.
    pub fn capacity(&self) -> usize {
        self.pages.len() * PAGE
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl<T> Index<usize> for Pages<T> {
    type Output = T;

    fn index(&self, key: usize) -> &T {
        &self.pages[key / PAGE][key % PAGE]
    }
}

impl<T> IndexMut<usize> for Pages<T> {
    fn index_mut(&mut self, key: usize) -> &mut T {
        &mut self.pages[key / PAGE][key % PAGE]
    }
}
