//! Just enough ASN.1 to walk a certificate that its vendor has encoded carelessly. Strict parsers refuse
//! lengths and numbers that are longer than they need be, and real EK certificates have both.

pub(crate) const BOOLEAN: u8 = 0x01;
pub(crate) const INTEGER: u8 = 0x02;
pub(crate) const BIT_STRING: u8 = 0x03;
pub(crate) const OCTET_STRING: u8 = 0x04;
pub(crate) const OID: u8 = 0x06;
pub(crate) const SEQUENCE: u8 = 0x30;

#[derive(Clone, Copy)]
pub(crate) struct Element<'a> {
    pub tag: u8,
    pub contents: &'a [u8],
    /// With its tag and length, as they were.
    pub whole: &'a [u8],
}

/// The elements that follow one another, up to the first that is not whole.
#[derive(Clone)]
pub(crate) struct Elements<'a>(pub &'a [u8]);

impl<'a> Iterator for Elements<'a> {
    type Item = Element<'a>;

    fn next(&mut self) -> Option<Element<'a>> {
        let (tag, length, rest) = match self.0 {
            [tag, short @ ..=0x7f, rest @ ..] => (*tag, usize::from(*short), rest),
            [tag, count @ 0x81..=0x88, rest @ ..] => {
                let (digits, rest) = rest.split_at_checked(usize::from(count & 0x7f))?;
                let length = digits.iter().try_fold(0usize, |length, digit| {
                    Some(length.checked_mul(256)? + usize::from(*digit))
                });
                (*tag, length?, rest)
            }
            _ => return None,
        };
        let (contents, after) = rest.split_at_checked(length)?;
        let whole = &self.0[..self.0.len() - after.len()];
        self.0 = after;
        Some(Element { tag, contents, whole })
    }
}

impl<'a> Elements<'a> {
    /// The next element, if it has this tag.
    pub fn expect(&mut self, tag: u8) -> Option<Element<'a>> {
        self.next().filter(|element| element.tag == tag)
    }
}

impl<'a> Element<'a> {
    pub fn children(&self) -> Elements<'a> {
        Elements(self.contents)
    }

    /// Of a BIT STRING of whole bytes.
    pub fn bits(&self) -> Option<&'a [u8]> {
        self.contents.strip_prefix(&[0])
    }

    /// Of an INTEGER that is not negative, whatever zeros it has or lacks in front.
    pub fn digits(&self) -> Vec<u8> {
        self.contents.iter().copied().skip_while(|byte| *byte == 0).collect()
    }
}
