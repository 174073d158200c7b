//! Estimating the memory that an answer takes while it waits.

use kvmesh_protocol::{Found, Grant, Placement, Placements, Request, Response, Route};

/// What the names of one store or master take, such as its host and address.
const NAMES_BYTES: usize = 128;

pub(super) fn may_have_large_answer(request: &Request) -> bool {
    use Request::{List, Locate, Namespaces, Prefixes, Reserve, ReservePacked, Stat, Status};
    matches!(
        request,
        Locate(_)
            | Reserve(_)
            | ReservePacked(..)
            | List(_)
            | Stat { .. }
            | Status
            | Namespaces
            | Prefixes
    )
}

/// About what `response` has on the heap. Encoding it to find out would slow every call.
pub(super) fn heap_bytes(response: &Response) -> usize {
    match response {
        Response::Located(located) => {
            let found = list(&located.found, |found| match found {
                Found::At(location) | Found::Packed(location, _) => {
                    placements(&location.placements)
                }
                _ => 0,
            });
            found + routes(&located.routes)
        }
        Response::Reserved(reserved) => {
            let grants = list(&reserved.grants, |grant| match grant {
                Grant::Write(granted) => placements(granted),
                _ => 0,
            });
            grants + routes(&reserved.routes)
        }
        Response::Page(page) => list(&page.entries, |entry| entry.key.len()),
        Response::Stats(objects) => list(objects, |object| {
            object.as_ref().map_or(0, |it| list(&it.replicas, |it| it.host.len() + NAMES_BYTES))
        }),
        Response::Status(status) => {
            let counters = status.counters.len() * NAMES_BYTES;
            counters + list(&status.stores, |store| NAMES_BYTES * (2 + store.labels.len()))
        }
        Response::Namespaces(namespaces) => list(namespaces, |namespace| namespace.name.len()),
        Response::Prefixes(prefixes) => list(prefixes, |it| it.prefix.len()),
        Response::Credentials(all) => list(all, |it| it.name.len() + it.prefix.len()),
        Response::Flags(flags) => size_of_val(&flags[..]),
        Response::Edited(outcomes) => size_of_val(&outcomes[..]),
        _ => 0,
    }
}

fn list<T>(items: &[T], heap_bytes: impl Fn(&T) -> usize) -> usize {
    size_of_val(items) + items.iter().map(heap_bytes).sum::<usize>()
}

fn placements(placements: &Placements) -> usize {
    let spilled =
        |it: &Placement| if it.extents.spilled() { size_of_val(&it.extents[..]) } else { 0 };
    list(placements, spilled) - if placements.spilled() { 0 } else { size_of_val(&placements[..]) }
}

fn routes(routes: &[Route]) -> usize {
    list(routes, |route| route.host.len() + NAMES_BYTES)
}
