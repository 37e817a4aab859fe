//! A client that sends exactly the bytes it is given, and can read a reply piece by piece.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

pub struct Request {
    address: String,
    head: String,
    body: Vec<u8>,
}

pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
    headers: Vec<(String, String)>,
    stream: BufReader<TcpStream>,
}

impl Request {
    pub fn new(address: &str, line: &str) -> Self {
        Self { address: address.into(), head: format!("{line} HTTP/1.1\r\n"), body: Vec::new() }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.head += &format!("{name}: {value}\r\n");
        self
    }

    pub fn json(self, body: &str) -> Self {
        self.body("application/json", body)
    }

    pub fn form(self, body: &str) -> Self {
        self.body("application/x-www-form-urlencoded", body)
    }

    pub fn body(self, content_type: &str, body: impl AsRef<[u8]>) -> Self {
        let request =
            if content_type.is_empty() { self } else { self.header("content-type", content_type) };
        request.header("content-length", &body.as_ref().len().to_string()).bytes(body)
    }

    pub fn chunked(self, content_type: &str, body: &[u8]) -> Self {
        let chunks = body.chunks(1000).chain([&[][..]]);
        let framed = chunks.flat_map(|chunk| {
            [format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat()
        });
        self.header("content-type", content_type)
            .header("transfer-encoding", "chunked")
            .bytes(framed.collect::<Vec<_>>())
    }

    /// What follows the head, whatever the head says.
    pub fn bytes(self, body: impl AsRef<[u8]>) -> Self {
        Self { body: body.as_ref().to_vec(), ..self }
    }

    pub fn write(self) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        let host = if self.head.contains("\nhost:") {
            String::new()
        } else {
            format!("host: {}\r\n", self.address)
        };
        stream.write_all(&[self.head.as_bytes(), host.as_bytes(), b"\r\n", &self.body].concat())?;
        Ok(stream)
    }

    /// Reads only the reply's head.
    pub fn open(self) -> Reply {
        Reply::head(self.write().unwrap()).unwrap()
    }

    pub fn send(self) -> Reply {
        self.try_send().unwrap()
    }

    /// Sends it now, and reads the reply when asked.
    pub fn start(self) -> impl FnOnce() -> Reply {
        let stream = self.write().unwrap();
        || {
            let mut reply = Reply::head(stream).unwrap();
            reply.finish().map(|()| reply).unwrap()
        }
    }

    pub fn try_send(self) -> io::Result<Reply> {
        let mut reply = Reply::head(self.write()?)?;
        reply.finish()?;
        Ok(reply)
    }
}

impl Reply {
    pub fn head(stream: TcpStream) -> io::Result<Self> {
        let mut reply = Self {
            status: 0,
            body: Vec::new(),
            headers: Vec::new(),
            stream: BufReader::new(stream),
        };
        reply.status = reply.line()?.split(' ').nth(1).unwrap().parse().unwrap();
        while let Some((name, value)) = reply.line()?.split_once(": ") {
            reply.headers.push((name.to_lowercase(), value.to_owned()));
        }
        Ok(reply)
    }

    pub fn finish(&mut self) -> io::Result<()> {
        if self.header("transfer-encoding").is_some() {
            while self.chunk()? {}
            return Ok(());
        }
        self.body =
            vec![0; self.header("content-length").map_or(0, |length| length.parse().unwrap())];
        self.stream.read_exact(&mut self.body)
    }

    /// Reads chunks until the body so far ends with `ending`.
    pub fn read_until(&mut self, ending: &str) {
        while !self.body.ends_with(ending.as_bytes()) {
            assert!(self.chunk().unwrap(), "the stream ended at {:?}", self.text());
        }
    }

    /// Reads chunks until the body so far holds `text`.
    pub fn read_past(&mut self, text: &str) {
        while !self.text().contains(text) {
            assert!(self.chunk().unwrap(), "the stream ended at {:?}", self.text());
        }
    }

    fn chunk(&mut self) -> io::Result<bool> {
        let mut chunk = vec![0; usize::from_str_radix(&self.line()?, 16).unwrap()];
        self.stream.read_exact(&mut chunk)?;
        self.body.extend(&chunk);
        self.line().map(|_| !chunk.is_empty())
    }

    fn line(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.stream.read_line(&mut line)?;
        line.strip_suffix("\r\n").map(str::to_owned).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(given, _)| given == name).map(|(_, value)| value.as_str())
    }

    pub fn decision(&self) -> &str {
        self.header("aegis-decision").unwrap()
    }

    pub fn seq(&self) -> usize {
        self.header("aegis-record").unwrap().rsplit(':').next().unwrap().parse().unwrap()
    }

    /// Asserts a refusal's status and code.
    #[track_caller]
    pub fn coded(self, status: u16, code: &str) -> Self {
        assert_eq!(
            (self.status, self.json()["code"].as_str()),
            (status, Some(code)),
            "{}",
            self.text()
        );
        self
    }

    /// The id of the approval that the call waits for.
    #[track_caller]
    pub fn approval(self) -> String {
        self.coded(403, "approval_needed").json()["approval_id"].as_str().unwrap().to_owned()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body)
            .unwrap_or_else(|_| panic!("{} {}", self.status, self.text()))
    }

    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{}", self.text());
        self
    }

    /// Asserts a refusal, and that its reason holds `reason`.
    #[track_caller]
    pub fn refused(self, status: u16, reason: &str) -> Self {
        assert_eq!(
            (self.status, self.header("content-type")),
            (status, Some("application/problem+json")),
            "{}",
            self.text()
        );
        super::assert_has(self.json()["error"]["message"].as_str().unwrap(), reason);
        self
    }
}

/// All are sent before any reply is read.
pub fn at_once(times: usize, request: impl Fn(usize) -> Request) -> Vec<Reply> {
    let started: Vec<_> = (0..times).map(|n| request(n).start()).collect();
    started.into_iter().map(|reply| reply()).collect()
}

pub fn count(replies: &[Reply], status: u16) -> usize {
    replies.iter().filter(|reply| reply.status == status).count()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

pub fn gunzip(bytes: &[u8]) -> String {
    io::read_to_string(flate2::read::GzDecoder::new(bytes)).unwrap()
}
