//! A listener and its clients, on loopback.

use std::net::{IpAddr, Ipv4Addr};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::protocol::{Network, PortRange};

const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;

fn on_loopback(ports: Option<PortRange>) -> Network {
    Network {
        interface: Some("lo".into()),
        ports,
    }
}

fn listener(hosts: u32) -> Listener {
    Listener::open(
        &on_loopback(None),
        (0..hosts).map(|host| format!("h{host}")),
    )
    .unwrap()
}

/// The parent's end and the proxy's end of a link.
async fn join(listener: &mut Listener, ticket: &Ticket, host: &str) -> [(Reader, Writer); 2] {
    let (parent, proxy) = tokio::join!(listener.next(), dial(ticket, host, DEADLINE));
    let (joined, reader, writer) = parent.unwrap();
    assert_eq!(joined, host);
    [(reader, writer), proxy.unwrap()]
}

async fn refusal(listener: &mut Listener, ticket: &Ticket, host: &str) -> Option<DialError> {
    tokio::select! {
        _ = listener.next() => panic!("the client was admitted"),
        outcome = dial(ticket, host, DEADLINE) => outcome.err(),
    }
}

#[tokio::test]
async fn bytes_cross_intact_in_both_directions_and_end_cleanly() {
    let mut listener = listener(1);
    let ticket = Ticket::parse(&listener.ticket().reveal()).unwrap();
    let [parent, proxy] = join(&mut listener, &ticket, "h0").await;
    let data: Vec<u8> = (0..300_000u32).map(|n| (n % 251) as u8).collect();
    for (mut reader, mut writer) in [(parent.0, proxy.1), (proxy.0, parent.1)] {
        let mut got = Vec::new();
        let send = async {
            writer.write_all(&data).await?;
            writer.shutdown().await
        };
        tokio::try_join!(send, reader.read_to_end(&mut got)).unwrap();
        assert!(got == data);
    }
}

#[tokio::test]
async fn each_host_joins_once_and_then_the_port_closes() {
    let mut listener = listener(2);
    let ticket = listener.ticket();
    join(&mut listener, &ticket, "h0").await;
    assert_eq!(
        refusal(&mut listener, &ticket, "h0").await,
        Some(DialError::Rejected)
    );
    assert_eq!(
        refusal(&mut listener, &ticket, "h2").await,
        Some(DialError::Rejected)
    );
    join(&mut listener, &ticket, "h1").await;
    assert_eq!(
        dial(&ticket, "h1", DEADLINE).await.err(),
        Some(DialError::Unreachable)
    );
}

#[tokio::test]
async fn clients_with_a_wrong_key_junk_or_no_data_are_refused_and_block_no_proxy() {
    let mut listener = listener(1);
    let ticket = listener.ticket();
    let mut junk = TcpStream::connect((LOOPBACK, ticket.port)).await.unwrap();
    junk.write_all(&[b'x'; 48]).await.unwrap();
    let mut crowd = Vec::new();
    for _ in 0..listen::SPARE_HANDSHAKES + 20 {
        crowd.push(TcpStream::connect((LOOPBACK, ticket.port)).await.unwrap());
    }
    let wrong = Ticket {
        key: [7; 32],
        ..ticket.clone()
    };
    assert_eq!(
        refusal(&mut listener, &wrong, "h0").await,
        Some(DialError::Rejected)
    );
    for mut stranger in [junk, crowd.remove(0)] {
        assert!(
            stranger.read_u8().await.is_err(),
            "a client without the key must be disconnected with no reply"
        );
    }
    join(&mut listener, &ticket, "h0").await;
}

#[tokio::test]
async fn a_proxy_joins_once_among_closed_silent_and_repeated_addresses() {
    let mut listener = listener(1);
    let mut ticket = listener.ticket();
    let [closed, mute] = [2, 3].map(|last| IpAddr::from([127, 0, 0, last]));
    let _mute = TcpListener::bind((mute, ticket.port)).await.unwrap();
    ticket.addresses = vec![closed, mute, LOOPBACK.into(), LOOPBACK.into()];
    let [mut parent, mut proxy] = join(&mut listener, &ticket, "h0").await;
    proxy.1.write_u8(42).await.unwrap();
    proxy.1.flush().await.unwrap();
    assert_eq!(parent.0.read_u8().await.unwrap(), 42);
}

#[tokio::test]
async fn the_wire_shows_no_plain_text_and_an_altered_record_is_an_error() {
    let mut listener = listener(1);
    let mut ticket = listener.ticket();
    let relay = TcpListener::bind((LOOPBACK, 0)).await.unwrap();
    let port = std::mem::replace(&mut ticket.port, relay.local_addr().unwrap().port());
    let relay = tokio::spawn(async move {
        let (mut proxy, _) = relay.accept().await.unwrap();
        let mut parent = TcpStream::connect((LOOPBACK, port)).await.unwrap();
        let mut bytes = [0; 48];
        for (up, down) in [(48, 48), (2 + 3 + 16, 2 + 1 + 16)] {
            proxy.read_exact(&mut bytes[..up]).await.unwrap();
            parent.write_all(&bytes[..up]).await.unwrap();
            parent.read_exact(&mut bytes[..down]).await.unwrap();
            proxy.write_all(&bytes[..down]).await.unwrap();
        }
        let record = &mut bytes[..2 + 6 + 16];
        proxy.read_exact(record).await.unwrap();
        assert!(!record.windows(6).any(|bytes| bytes == b"secret"));
        record[4] ^= 1;
        parent.write_all(record).await.unwrap();
    });
    let [mut parent, mut proxy] = join(&mut listener, &ticket, "h0").await;
    proxy.1.write_all(b"secret").await.unwrap();
    proxy.1.flush().await.unwrap();
    relay.await.unwrap();
    assert_eq!(
        parent.0.read_u8().await.unwrap_err().kind(),
        std::io::ErrorKind::InvalidData
    );
}

#[tokio::test]
async fn a_full_port_range_and_an_unknown_interface_are_named() {
    let taken = listener(1);
    let port = taken.ticket().port;
    let network = on_loopback(Some(format!("{port}:{port}").parse().unwrap()));
    let error = Listener::open(&network, []).err().unwrap();
    assert_eq!(
        error.to_string(),
        format!("no port from {port} to {port} is free")
    );

    let network = Network {
        interface: Some("ib9".into()),
        ports: None,
    };
    let error = Listener::open(&network, []).err().unwrap().to_string();
    assert!(
        error.contains("no interface 'ib9'") && error.contains("lo"),
        "{error}"
    );
}

#[test]
fn port_ranges_are_read_in_the_spellings_of_other_launchers() {
    let range: PortRange = "5000:5010".parse().unwrap();
    for text in ["5000-5010", "5000,5010", " 5000 : 5010 "] {
        assert_eq!(text.parse::<PortRange>().unwrap(), range);
    }
    for text in ["", "9:1", "1:70000", "a:b", "1:2:3"] {
        assert!(text.parse::<PortRange>().is_err(), "{text}");
    }
}
