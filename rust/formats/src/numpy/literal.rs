//! The Python literals that a header is written in. Nothing is evaluated.

const DEEPEST: usize = 64;

pub struct Literal<'a> {
    pub value: Value<'a>,
    /// How it is written.
    pub source: &'a str,
}

pub enum Value<'a> {
    Bool(bool),
    Count(u64),
    /// With its escapes as they are written.
    Str(&'a str),
    Tuple(Vec<Literal<'a>>),
    List(Vec<Literal<'a>>),
    /// Keys and values in turn.
    Dict(Vec<Literal<'a>>),
}

/// `None` unless all of the text is one literal.
pub fn parse(text: &str) -> Option<Literal<'_>> {
    let mut parser = Parser { rest: text };
    let literal = parser.literal(0)?;
    parser.rest.trim_ascii().is_empty().then_some(literal)
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_ascii_start().strip_prefix(token);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn literal(&mut self, depth: usize) -> Option<Literal<'a>> {
        self.rest = self.rest.trim_ascii_start();
        let start = self.rest;
        let value = if depth == DEEPEST {
            return None;
        } else if self.eat("(") {
            Value::Tuple(self.items(")", depth)?)
        } else if self.eat("[") {
            Value::List(self.items("]", depth)?)
        } else if self.eat("{") {
            Value::Dict(self.items("}", depth)?)
        } else if self.eat("True") {
            Value::Bool(true)
        } else if self.eat("False") {
            Value::Bool(false)
        } else if start.starts_with(|first: char| first.is_ascii_digit()) {
            Value::Count(self.count()?)
        } else {
            Value::Str(self.string()?)
        };
        let source = &start[..start.len() - self.rest.len()];
        Some(Literal { value, source })
    }

    fn items(&mut self, closing: &str, depth: usize) -> Option<Vec<Literal<'a>>> {
        let mut items = Vec::new();
        while !self.eat(closing) {
            items.push(self.literal(depth + 1)?);
            if closing == "}" {
                self.eat(":").then_some(())?;
                items.push(self.literal(depth + 1)?);
            }
            if !self.eat(",") {
                return self.eat(closing).then_some(items);
            }
        }
        Some(items)
    }

    fn count(&mut self) -> Option<u64> {
        let len = self.rest.bytes().take_while(u8::is_ascii_digit).count();
        let (digits, rest) = self.rest.split_at(len);
        // Python 2 marked long integers.
        self.rest = rest.strip_prefix('L').unwrap_or(rest);
        digits.parse().ok()
    }

    fn string(&mut self) -> Option<&'a str> {
        let mut characters = self.rest.strip_prefix('u').unwrap_or(self.rest).chars();
        let quote = characters.next().filter(|quote| "'\"".contains(*quote))?;
        let inside = characters.as_str();
        loop {
            match characters.next()? {
                '\\' => _ = characters.next()?,
                found if found == quote => break,
                _ => {}
            }
        }
        self.rest = characters.as_str();
        Some(&inside[..inside.len() - self.rest.len() - 1])
    }
}
