//! Tests of the client against the server, over a real socket.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rankrun_pmi::{
    Answer, Client, ClientError, Event, LauncherRequest, LocalRank, Member, Published, Server,
    Spawn, SpawnProgram, Value, Version, WorldInfo,
};

/// Serves a world of one rank until the client closes the socket, and returns the client's requests
/// for the launcher. Without a `rank`, the client must name its own, as in port mode.
fn serve(mut socket: UnixStream, rank: Option<u32>) -> Vec<LauncherRequest> {
    let world = WorldInfo {
        universe_size: Some(8),
        ..WorldInfo::new("job", 1)
    };
    let mut server = Server::new(world, vec![LocalRank { rank: 0, appnum: 3 }]);
    let connection = server.connect(rank);
    let mut requests = Vec::new();
    let mut buffer = [0; 64];
    while let read @ 1.. = socket.read(&mut buffer).unwrap() {
        server.handle_bytes(connection, &buffer[..read]).unwrap();
        while let Some(event) = server.poll_event() {
            match event {
                Event::Fence { .. } => server.finish_fence(),
                Event::Request { id, request, .. } => {
                    server.answer(id, answer(&request)).unwrap();
                    requests.push(request);
                }
                _ => {}
            }
        }
        while let Some((_, reply)) = server.poll_transmit() {
            socket.write_all(&reply).unwrap();
        }
    }
    requests
}

/// The answer of a stand-in launcher, which knows only the service `ocean`.
fn answer(request: &LauncherRequest) -> Answer {
    match request {
        LauncherRequest::Publish { .. } => Answer::Done,
        LauncherRequest::Lookup { keys, .. } if keys == &[b"ocean"] => {
            Answer::Found(vec![Published {
                key: b"ocean".into(),
                value: Value::Text(b"a;b".into()),
                owner: Member {
                    namespace: Default::default(),
                    rank: Some(0),
                },
            }])
        }
        LauncherRequest::Spawn(_) => Answer::Spawned {
            world: 1,
            name: "child".into(),
        },
        _ => Answer::Failed("unknown".into()),
    }
}

#[test]
fn every_call_works_in_both_versions_and_both_modes() {
    for version in [Version::V1, Version::V2] {
        for port_mode in [false, true] {
            let (ours, theirs) = UnixStream::pair().unwrap();
            let server = std::thread::spawn(move || serve(theirs, (!port_mode).then_some(0)));
            let mut pmi = Client::open(ours.into(), version, 0, (!port_mode).then_some(1)).unwrap();
            assert_eq!(
                (pmi.rank(), pmi.size(), pmi.appnum(), pmi.world()),
                (0, 1, 3, "job")
            );
            assert_eq!(pmi.universe_size().unwrap(), Some(8));

            pmi.put("key", "x=1;y").unwrap();
            assert_eq!(pmi.put("key2", "two words").is_ok(), version == Version::V2);
            pmi.fence().unwrap();
            assert_eq!(pmi.get("key").unwrap().unwrap(), b"x=1;y");
            assert_eq!(pmi.get("other").unwrap(), None);

            pmi.publish("ocean", "a;b").unwrap();
            assert_eq!(pmi.lookup("ocean").unwrap().unwrap(), b"a;b");
            assert_eq!(pmi.lookup("land").unwrap(), None);
            let refused = pmi.unpublish("land");
            assert!(matches!(refused, Err(ClientError::Refused(why)) if why == "unknown"));

            let program = SpawnProgram {
                count: 2,
                program: b"./worker".into(),
                args: vec![b"a b".into(), b"".into()],
                info: vec![(b"host".into(), b"b".into())],
                env: Vec::new(),
            };
            let spawn = Spawn {
                programs: vec![program.clone(), program],
                preput: vec![(b"port".into(), b"p".into())],
            };
            pmi.spawn(spawn.clone()).unwrap();
            pmi.finalize().unwrap();
            assert_eq!(
                server.join().unwrap().pop(),
                Some(LauncherRequest::Spawn(spawn))
            );
        }
    }
}
