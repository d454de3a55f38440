//! A mutable reference that a struct without a lifetime parameter can hold during a scope.
//!
//! ```
//! use fulmen_sys::scoped_ref::with_scoped_ref;
//!
//! let mut count = 1;
//! let expired = with_scoped_ref(&mut count, |reference| {
//!     reference.with(|count| *count += 1);
//!     reference
//! });
//! assert_eq!(expired.with(|count| *count), None);
//! assert_eq!(count, 2);
//! ```

use std::{cell::Cell, ptr::NonNull, rc::Rc};

/// Holds the value's address while the scope is open and the value is not borrowed. `Cell` makes it invariant in `T`.
type Slot<T> = Cell<Option<NonNull<T>>>;

/// Access to a value while [`with_scoped_ref`] runs. The default value is empty.
pub struct ScopedRef<T: ?Sized>(Option<Rc<Slot<T>>>);

/// Stores `content` in the slot on drop, including during a panic.
struct Finally<'a, T: ?Sized> {
    slot: &'a Slot<T>,
    content: Option<NonNull<T>>,
}

impl<T: ?Sized> Drop for Finally<'_, T> {
    fn drop(&mut self) {
        self.slot.set(self.content);
    }
}

/// Runs `body` with a reference to `value`. The reference and its clones expire when `body` ends.
pub fn with_scoped_ref<T: ?Sized, R>(value: &mut T, body: impl FnOnce(ScopedRef<T>) -> R) -> R {
    let slot = Rc::new(Cell::new(Some(NonNull::from(value))));
    let _expire = Finally { slot: &slot, content: None };
    body(ScopedRef(Some(Rc::clone(&slot))))
}

impl<T: ?Sized> ScopedRef<T> {
    /// Calls `f` on the value. Returns `None` if the reference is empty, expired or already borrowed.
    pub fn with<R>(&self, f: impl FnOnce(&mut T) -> R) -> Option<R> {
        let slot = self.0.as_deref()?;
        let mut value = slot.take()?;
        let _restore = Finally { slot, content: Some(value) };
        // SAFETY: the slot was full, so `with_scoped_ref` is further up this thread's stack and holds the
        // only other borrow; while it is empty, no other reference can be created.
        Some(f(unsafe { value.as_mut() }))
    }
}

impl<T: ?Sized> Clone for ScopedRef<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: ?Sized> Default for ScopedRef<T> {
    fn default() -> Self {
        Self(None)
    }
}
