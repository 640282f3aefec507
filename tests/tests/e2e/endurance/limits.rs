//! Input that never ends, given to programs that would die if they kept it all.

use std::{
    io::{Read, Write},
    net::TcpListener,
    os::unix::net::UnixStream,
    thread,
};

use agentd_tests::*;

/// In KiB: three times the largest limit, since a growing buffer doubles.
const CAP: &str = "ulimit -d 786432";

/// Writes `start`, and then `piece` until the other side hangs up.
fn flood(mut stream: impl Write, start: &str, piece: &str) {
    let piece = piece.repeat((1 << 16) / piece.len());
    let _ = stream.write_all(start.as_bytes());
    while stream.write_all(piece.as_bytes()).is_ok() {}
}

/// The table of a provider whose reply never ends.
fn endless_provider(name: &str, api: &str, start: &'static str, piece: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 1]);
            flood(stream, &format!("HTTP/1.0 {start}"), piece);
        }
    });
    format!("[providers.{name}]\napi = \"{api}\"\nbase_url = \"{url}\"\nmax_retries = 0\ncontext_window = 9000\n")
}

#[test]
fn endless_input_is_refused_under_a_memory_cap() {
    let mock = Mock::answering("ok");
    let providers = [
        endless_provider("line", "chat", "200 OK\r\n\r\ndata: ", "a"),
        endless_provider("error", "chat", "400 No\r\n\r\n", "wrong "),
        format!(
            "[providers.roots]\napi = \"chat\"\nbase_url = \"{}\"\nca_file = \"/dev/zero\"",
            mock.url().replace("http", "https")
        ),
    ];
    let world = World::with(&mock, Api::Chat, &providers.concat());
    world.script(&format!("{CAP}; agentctl daemon start")).run().ok();
    let pid = world.daemon_pid();

    for (command, code, cause) in [
        ("yes | agentctl send", 2, "32 MiB"),
        ("agentctl send -n --schema /dev/zero hi", 2, "16 MiB"),
        ("agentctl send -n -m roots/m hi", 2, "16 MiB"),
        ("yes | tr -d '\\n' | agentctl secret set KEY --host example.test", 2, "16384 bytes"),
        ("head -c 300M /dev/zero | agentctl import -", 2, "256 MiB"),
        ("agentctl send -n -m line/m hi", 1, "256 MiB"),
        ("agentctl send -n -m error/m hi", 1, "wrong wrong"),
    ] {
        assert_contains(world.script(&format!("{CAP}; {command}")).run().exits(code), cause);
    }

    let mut socket = UnixStream::connect(world.state("run/agentd.sock")).unwrap();
    let mut answer = Vec::new();
    flood(&mut socket, "", "[");
    let _ = socket.read_to_end(&mut answer);
    assert_contains(String::from_utf8_lossy(&answer), "64 MiB");

    let client = world.key(&["k"]);
    let head = format!(
        "POST /v1/responses HTTP/1.1\r\nhost: {}\r\nauthorization: Bearer {}\r\ntransfer-encoding: chunked\r\n\r\n",
        client.address, client.key
    );
    let mut connection = client.connect();
    flood(connection.get_mut(), &head, &format!("1000\r\n{}\r\n", " ".repeat(0x1000)));
    assert_eq!(gateway::Answer::to(connection, b"").status, 413);

    assert_eq!((world.send("c", "hi").as_str(), world.daemon_pid()), ("ok\n", pid));
    super::assert_no_panic(&world);
}
